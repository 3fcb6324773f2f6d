"""What becomes of each of TRL's options: it is honoured, it has no effect, or it is refused.

Only one that would change the result is refused. An option in no list must keep its default, so one that a later TRL
adds is refused too.
"""

from dataclasses import MISSING, fields
from typing import Any

from grpo_runtime.validation import from_json, rules_of

from .options import GENERATION_KEYS, OPTION_RULES, ForwardedOptions

HONOURED = {*OPTION_RULES, *rules_of(ForwardedOptions)}


def by_name(names_by_reason: dict[str, str]) -> dict[str, str]:
    return {name: reason for reason, names in names_by_reason.items() for name in names.split()}


# No value of these changes the result, and nobody would miss what they do.
WITHOUT_EFFECT = by_name(
    {
        "only scripts read it": "do_train do_eval do_predict",
        "shapes and the KV cache are static": "pad_to_multiple_of use_cache cache_implementation",
        "every column reaches the rewards": "label_names remove_unused_columns",
        "there is no DataLoader": "dataloader_drop_last dataloader_num_workers dataloader_pin_memory "
        "dataloader_in_order dataloader_persistent_workers dataloader_prefetch_factor "
        "dataloader_multiprocessing_context",
        "rank 0 logs": "log_on_each_node",
        "there is no DDP wrapper": "ddp_find_unused_parameters",
        "weights are not sent by NCCL": "vllm_group_port",
        "the server does not sleep": "vllm_enable_sleep_mode",
        "each layer is recomputed whole": "activation_checkpointing_kwargs gradient_checkpointing_kwargs",
        "SIGTERM saves the run already": "enable_jit_checkpoint",
    }
)

# Nor does any value of these, but a user who sets one is told.
NOTICED = by_name(
    {
        "the head is already computed in chunks": "use_liger_kernel liger_kernel_config",
        "set backend='compile', and its `compiler`": "torch_compile torch_compile_backend torch_compile_mode",
        "each layer is sharded, with nothing to tune": "fsdp_config",
        "DeepSpeed is not used": "ds3_gather_for_generation",
        "accelerate and DDP are not used": "average_tokens_across_devices ddp_backend ddp_broadcast_buffers "
        "ddp_bucket_cap_mb ddp_static_graph local_rank",
        "max_row_tokens bounds the memory": "auto_find_batch_size torch_empty_cache_steps",
        "the trainer or vLLM does the sampling": "use_transformers_continuous_batching use_transformers_paged "
        "transformers_continuous_batching_config",
        "the completions stay in output_dir": "log_completions_hub_repo",
        "evaluation gives means and pass@k, in the precision of training": "batch_eval_metrics eval_accumulation_steps "
        "eval_do_concat_batches eval_use_gather_object include_for_metrics prediction_loss_only fp16_full_eval "
        "bf16_full_eval",
        "as in TRL, the order of the rows follows from seed": "data_seed length_column_name train_sampling_strategy",
        "it is for supervised training": "label_smoothing_factor",
        "rank 0 saves": "save_on_each_node",
        "the log has a fixed form": "debug include_num_input_tokens_seen log_multimodal logging_nan_inf_filter "
        "skip_memory_metrics",
    }
)

REFUSED = by_name(
    {
        "with dropout, two passes over the same tokens differ": "disable_dropout",
        "the head computes in the type of the other layers": "cast_lm_head_to_fp32",
        "DeepSpeed is not used here; set fsdp=True or zero1=True": "deepspeed",
        "set fsdp and tensor_parallel_size": "parallelism_config",
        "accelerate is not used here": "accelerator_config",
        "sampling is not constrained": "vllm_structured_outputs_regex",
        "a resumed run goes on at its place in the data": "ignore_data_skip",
        "no callback's state is saved": "restore_callback_states_from_checkpoint",
        "the optimizer is AdamW or SGD": "optim_args optim_target_modules",
        "it is for supervised training": "neftune_noise_alpha",
    }
)

# Other ways to say the default, among them what transformers and its parser turn it into.
SAME_AS_DEFAULT: dict[str, list[Any]] = {"debug": [[], None], "include_num_input_tokens_seen": [False, "no"]}
# In generation_kwargs, these change nothing at these values.
NEUTRAL_GENERATION: dict[str, list[Any]] = {"do_sample": [True], "use_cache": [True, False], "num_beams": [1], "n": [1]}


def changed_options(config: Any) -> list[tuple[str, Any, Any]]:
    """The name, value and default of each option of TRL's that is set, and is neither honoured nor without effect."""
    changed = []
    for option in fields(config):
        name, value = option.name, getattr(config, option.name)
        if name in HONOURED or name in WITHOUT_EFFECT or not declared_by_library(config, name):
            continue
        default = option.default if option.default_factory is MISSING else option.default_factory()
        if value != default and value not in SAME_AS_DEFAULT.get(name, []) and not is_unset(value):
            changed.append((name, value, default))
    return changed


def refusals(config: Any) -> list[str]:
    problems = [
        f"{name}={value!r:.80} is not supported ({REFUSED.get(name, 'it is new in TRL')}): leave it at {default!r}."
        for name, value, default in changed_options(config)
        if name not in NOTICED
    ]
    generation = from_json("generation_kwargs", config.generation_kwargs)
    for key, value in generation.items() if isinstance(generation, dict) else ():
        if key not in GENERATION_KEYS and value not in NEUTRAL_GENERATION.get(key, ()):
            advice = f"set the option {key}" if hasattr(config, key) else f"it takes {', '.join(GENERATION_KEYS)}"
            problems.append(f"{key}={value!r:.80} in generation_kwargs is not supported: {advice}.")
    return problems


def notice(config: Any) -> str:
    """Of all the options that are set in vain. Empty if there is none."""
    names = [name for name, _, _ in changed_options(config) if name in NOTICED]
    reasons = dict.fromkeys(NOTICED[name] for name in names)
    parts = [f"{', '.join(name for name in names if NOTICED[name] == reason)} ({reason})" for reason in reasons]
    return f"These options have no effect here, and none on the result: {'; '.join(parts)}." if parts else ""


def declared_by_library(config: Any, name: str) -> bool:
    """False for a field that a script has added in a subclass, for its own use."""
    base = next(cls for cls in type(config).__mro__ if cls.__module__ == "neuron_impl.config")
    return name in base.__dataclass_fields__  # type: ignore[attr-defined]


def is_unset(value: Any) -> bool:
    return type(value).__name__ == "AcceleratorConfig" and value == type(value)()
