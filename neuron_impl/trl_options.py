"""What becomes of each of TRL's options: it is honoured, it has no effect, or it is refused.

An option in no list must keep its default, so one that a later TRL adds is refused too.
"""

from dataclasses import MISSING, fields
from typing import Any

from grpo_runtime.validation import from_json, rules_of

from .options import OPTION_RULES, ForwardedOptions

HONOURED = {*OPTION_RULES, *rules_of(ForwardedOptions)}

# No value of these changes the result.
WITHOUT_EFFECT = {
    **dict.fromkeys(("do_train", "do_eval", "do_predict"), "only scripts read it"),
    **dict.fromkeys(("pad_to_multiple_of", "use_cache", "cache_implementation"), "shapes and the KV cache are static"),
    **dict.fromkeys(("label_names", "remove_unused_columns"), "every column reaches the rewards"),
    **dict.fromkeys(
        (
            *("dataloader_drop_last", "dataloader_num_workers", "dataloader_pin_memory", "dataloader_in_order"),
            *("dataloader_persistent_workers", "dataloader_prefetch_factor", "dataloader_multiprocessing_context"),
        ),
        "there is no DataLoader",
    ),
    "log_on_each_node": "rank 0 logs",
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

# Other ways to say the default, among them what transformers and its parser turn it into.
SAME_AS_DEFAULT: dict[str, list[Any]] = {
    "debug": [[], None],
    "tf32": [False],
    "include_num_input_tokens_seen": [False, "no"],
    "generation_kwargs": [{}],
    "activation_checkpointing_kwargs": [{}, {"use_reentrant": False}],
    "gradient_checkpointing_kwargs": [{}, {"use_reentrant": False}],
}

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
        "the trainer or vLLM does the sampling": "use_transformers_continuous_batching use_transformers_paged "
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
    """`config` is a dataclass of TRL's, with fields that `NeuronOptions` leaves out."""
    problems = []
    for option in fields(config):
        name, value = option.name, getattr(config, option.name)
        if name in HONOURED or name in WITHOUT_EFFECT or not declared_by_library(config, name):
            continue
        default = option.default if option.default_factory is MISSING else option.default_factory()
        value = from_json(name, value) if name in SAME_AS_DEFAULT else value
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
