"""Which options are honoured. Any other must keep its default, so one that a later TRL adds is refused too."""

from dataclasses import MISSING, fields
from typing import Annotated, Any, Literal

from pydantic import Field

from grpo_runtime.options import RULES, check_one_source
from grpo_runtime.validation import Finite, Folder, NotNegative, PositiveCount, at_least

Tokens = Annotated[int, at_least(2)]
Buckets = Annotated[list[Tokens], Field(min_length=1)]

VALUE_RULES: dict[str, Any] = RULES | {
    "scale_rewards": Annotated[
        Literal["group", "batch", "none"] | bool, Field(description="one of 'group', 'batch', 'none'")
    ],
    "output_dir": Folder | None,
    "generation_batch_size": Tokens | None,
    "num_generations_eval": PositiveCount | None,
    "per_device_eval_batch_size": PositiveCount,
    "activation_checkpointing": bool | None,
    "gradient_checkpointing": bool | None,
    "logging_steps": NotNegative,
    "eval_steps": NotNegative | None,
    "backend": Literal["auto", "xla", "compile", "eager"],
    "compiler": Annotated[str, Field(description="the name of a back end of torch.compile")],
    "try_largest_first": bool,
    "eval_pass_threshold": Finite,
    "experimental": bool,
    "zero1": bool,
    "vllm_overlap": bool,
    "spmd_devices": PositiveCount | None,
    "prompt_buckets": Buckets | None,
    "row_buckets": Buckets | None,
    "max_row_tokens": Tokens | None,
    "logit_chunk_tokens": PositiveCount,
    "sampling_chunk_tokens": PositiveCount,
    "max_cache_bytes": PositiveCount,
    "ddp_timeout": PositiveCount,
}

# Checked by the config, by transformers, or by what they are passed to.
ALSO_HONOURED = {
    *("lr_scheduler_kwargs", "model_init_kwargs", "trust_remote_code", "router_aux_loss_coef"),
    *("logging_strategy", "logging_first_step", "disable_tqdm", "report_to", "run_name", "project"),
    *("trackio_space_id", "trackio_bucket_id", "trackio_static_space_id"),
    *("eval_strategy", "eval_delay", "eval_on_start", "save_only_model", "resume_from_checkpoint"),
    *("vllm_importance_sampling_cap",),
}

# No value of these changes the result.
WITHOUT_EFFECT = {
    **dict.fromkeys(("do_train", "do_eval", "do_predict"), "only scripts read it"),
    **dict.fromkeys(("pad_to_multiple_of", "use_cache", "cache_implementation"), "shapes and the cache are static"),
    **dict.fromkeys(("label_names", "remove_unused_columns"), "every column reaches the rewards"),
    **dict.fromkeys(
        (
            *("dataloader_drop_last", "dataloader_num_workers", "dataloader_pin_memory", "dataloader_in_order"),
            *("dataloader_persistent_workers", "dataloader_prefetch_factor", "dataloader_multiprocessing_context"),
        ),
        "there is no DataLoader",
    ),
    "log_on_each_node": "the first rank logs",
    "ddp_find_unused_parameters": "there is no DDP wrapper",
    "vllm_group_port": "weights are not sent by NCCL",
    **dict.fromkeys(
        (
            *("vllm_gpu_memory_utilization", "vllm_tensor_parallel_size", "vllm_enable_sleep_mode"),
            *("vllm_max_model_length", "vllm_model_impl"),
        ),
        "the server takes its own flags",
    ),
}

# Other ways to say the default, among them what transformers turns it into, so that a config can be copied.
SAME_AS_DEFAULT: dict[str, list[Any]] = {
    "debug": [[]],
    "tf32": [False],
    "include_num_input_tokens_seen": [False, "no"],
    "generation_kwargs": [{}],
    "activation_checkpointing_kwargs": [{}, {"use_reentrant": False}],
    "gradient_checkpointing_kwargs": [{}, {"use_reentrant": False}],
}

TRL_HOOKS = (
    *("compute_loss", "_compute_loss", "training_step", "prediction_step", "_prepare_inputs", "create_optimizer"),
    *("create_scheduler", "get_train_dataloader", "_generate", "_generate_single_turn", "_calculate_rewards"),
    *("_generate_and_score_completions", "_get_per_token_logps_and_entropies"),
)

REFUSED = {
    name: reason
    for reason, names in {
        "with dropout, two passes over the same tokens differ": "disable_dropout",
        "use bf16": "fp16 fp16_full_eval bf16_full_eval tf32 cast_lm_head_to_fp32",
        "DeepSpeed is not used here; set fsdp=True or zero1=True": "deepspeed ds3_gather_for_generation",
        "each layer is sharded by FSDP2, with nothing to tune": "fsdp_config",
        "set fsdp and tensor_parallel_size": "parallelism_config",
        "set backend='compile', and its `compiler`": "torch_compile torch_compile_backend torch_compile_mode",
        "accelerate and DDP are not used here": "accelerator_config average_tokens_across_devices ddp_backend "
        "ddp_broadcast_buffers ddp_bucket_cap_mb ddp_static_graph local_rank",
        "each layer is recomputed whole": "activation_checkpointing_kwargs gradient_checkpointing_kwargs",
        "set max_row_tokens to bound the memory": "auto_find_batch_size torch_empty_cache_steps",
        "sampling takes temperature, top_k, top_p and min_p": "generation_kwargs repetition_penalty "
        "vllm_structured_outputs_regex",
        "sampling is the trainer's own, or vLLM's": "use_transformers_continuous_batching use_transformers_paged "
        "transformers_continuous_batching_config",
        "the head is already computed in chunks": "use_liger_kernel liger_kernel_config",
        "upload output_dir afterwards": "push_to_hub hub_always_push hub_model_id hub_private_repo hub_revision "
        "hub_strategy hub_token log_completions_hub_repo",
        "evaluation gives means and pass@k": "batch_eval_metrics eval_accumulation_steps eval_do_concat_batches "
        "eval_use_gather_object include_for_metrics prediction_loss_only",
        "choose a checkpoint from the log": "load_best_model_at_end metric_for_best_model greater_is_better",
        "the order of the rows follows from seed and shuffle_dataset": "data_seed ignore_data_skip length_column_name "
        "train_sampling_strategy",
        "SIGTERM saves the run already": "enable_jit_checkpoint",
        "one rank saves, and no callback's state": "save_on_each_node restore_callback_states_from_checkpoint",
        "the optimizer is AdamW or SGD": "optim_args optim_target_modules",
        "it is for supervised training": "label_smoothing_factor neftune_noise_alpha",
        "run tools in a rollout_func": "max_tool_calling_iterations",
        "the log has a fixed form": "debug include_num_input_tokens_seen log_level log_level_replica log_multimodal "
        "log_unique_prompts logging_nan_inf_filter skip_memory_metrics",
        "call transformers.enable_full_determinism yourself": "full_determinism",
    }.items()
    for name in names.split()
}


def check_supported(config: Any) -> None:
    problems = []
    for option in fields(config):
        name, value = option.name, getattr(config, option.name)
        if (
            name in VALUE_RULES
            or name in ALSO_HONOURED
            or name in WITHOUT_EFFECT
            or not declared_by_library(config, name)
        ):
            continue
        default = option.default if option.default_factory is MISSING else option.default_factory()
        if value != default and value not in SAME_AS_DEFAULT.get(name, []) and not is_unset(value):
            shown = "..." if name.endswith("_token") else f"{value!r:.80}"
            reason = f" ({REFUSED[name]})" if name in REFUSED else ""
            problems.append(f"{name}={shown} is not supported{reason}: leave it at {default!r}.")
    if problems:
        raise ValueError("\n".join(problems))


def declared_by_library(config: Any, name: str) -> bool:
    """False for a field that a script has added in a subclass, for its own use."""
    base = next(cls for cls in type(config).__mro__ if cls.__module__ == "neuron_impl.config")
    return name in base.__dataclass_fields__  # type: ignore[attr-defined]


def is_unset(value: Any) -> bool:
    return type(value).__name__ == "AcceleratorConfig" and value == type(value)()


def refuse_arguments(**arguments: Any) -> None:
    given = [name for name, value in arguments.items() if value not in (None, (None, None), [])]
    if given:
        raise ValueError(f"This trainer does not support the argument {', '.join(given)}. Leave it out.")


def check_launch(trainer_class: Any, config: Any, eval_dataset: Any, sampler: Any, rollout_func: Any) -> None:
    if getattr(config, "algorithm", None) != trainer_class.config_base.algorithm:
        found = f"{type(config).__module__}.{type(config).__name__}"
        raise ValueError(f"args must be a {trainer_class.config_base.__name__}, not {found}.")
    config.validate()  # A script may have set options since it built the config.
    if config.generation_batch_size != config.micro_batch_size * config.steps_per_generation:
        raise ValueError(
            "The batch sizes or the number of devices have changed since the config was built. Build it again."
        )
    check_one_source(config, sampler, rollout_func)
    if eval_dataset is None and (config.eval_strategy != "no" or config.eval_on_start):
        raise ValueError("eval_strategy or eval_on_start is set, but there is no eval_dataset. Pass one.")
    overridden = [name for name in TRL_HOOKS if hasattr(trainer_class, name)]
    if overridden:
        raise ValueError(
            f"{trainer_class.__name__} defines {', '.join(overridden)}, which TRL would call and this trainer does not."
        )
