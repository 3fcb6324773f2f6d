"""The values that each option may take."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from os import PathLike
from typing import Any

Rule = tuple[Callable[[Any], bool], str]


def whole(minimum: int) -> Rule:
    return (
        lambda value: isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum,
        f"a whole number of at least {minimum}",
    )


def number(accepts: Callable[[Any], bool], description: str) -> Rule:
    return (
        lambda value: isinstance(value, Real) and not isinstance(value, bool) and accepts(float(value)),
        f"a number {description}",
    )


def one_of(*choices: str) -> Rule:
    return (lambda value: value in choices, "one of " + ", ".join(map(repr, choices)))


def optional(rule: Rule) -> Rule:
    return (lambda value: value is None or rule[0](value), f"{rule[1]}, or None")


def list_of(rule: Rule) -> Rule:
    return (
        lambda value: isinstance(value, list | tuple) and len(value) > 0 and all(map(rule[0], value)),
        f"a list in which each entry is {rule[1]}",
    )


def is_range(value: Any) -> bool:
    return list_of(number(lambda end: end == end, ""))[0](value) and len(value) == 2 and value[0] <= value[1]


POSITIVE = number(lambda value: 0 < value < math.inf, "above 0")
NOT_NEGATIVE = number(lambda value: 0 <= value < math.inf, "of at least 0")
BELOW_ONE = number(lambda value: 0 <= value < 1, "from 0 up to, but not including, 1")
SHARE = number(lambda value: 0 <= value <= 1, "from 0 to 1")
FINITE = number(math.isfinite, "that is finite")
FLAG: Rule = (lambda value: isinstance(value, bool), "True or False")
FOLDER: Rule = (lambda value: isinstance(value, str | PathLike), "the path of a folder")
SCHEDULES = (
    *("linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup"),
    *("inverse_sqrt", "cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay"),
)

RULES: dict[str, Rule] = {
    "output_dir": FOLDER,
    "seed": whole(0),
    "bf16": optional(FLAG),
    "use_cpu": FLAG,
    "num_generations": whole(2),
    "per_device_train_batch_size": whole(1),
    "gradient_accumulation_steps": whole(1),
    "steps_per_generation": optional(whole(1)),
    "num_iterations": whole(1),
    "num_train_epochs": POSITIVE,
    "max_steps": (lambda value: value == -1 or whole(1)[0](value), "at least 1, or -1 to go by num_train_epochs"),
    "shuffle_dataset": optional(FLAG),
    "max_prompt_length": optional(whole(1)),
    "protected_tokens": optional((lambda value: value == [] or list_of(whole(0))[0](value), "a list of token ids")),
    "activation_offloading": FLAG,
    "fsdp": optional(FLAG),
    "tensor_parallel_size": whole(1),
    "max_completion_length": whole(1),
    "temperature": POSITIVE,
    "top_k": optional(whole(0)),
    "top_p": number(lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "min_p": optional(SHARE),
    "importance_sampling_level": one_of("token", "sequence"),
    "epsilon": NOT_NEGATIVE,
    "epsilon_high": optional(NOT_NEGATIVE),
    "delta": optional(POSITIVE),
    "sapo_temperature_pos": POSITIVE,
    "sapo_temperature_neg": POSITIVE,
    "vespo_k_pos": NOT_NEGATIVE,
    "vespo_k_neg": NOT_NEGATIVE,
    "vespo_lambda_pos": NOT_NEGATIVE,
    "vespo_lambda_neg": NOT_NEGATIVE,
    "off_policy_mask_threshold": optional(NOT_NEGATIVE),
    "beta": NOT_NEGATIVE,
    "use_bias_correction_kl": FLAG,
    "sync_ref_model": FLAG,
    "ref_model_mixup_alpha": SHARE,
    "ref_model_sync_steps": whole(1),
    "top_entropy_quantile": SHARE,
    "entropy_coef": FINITE,
    "use_adaptive_entropy": FLAG,
    "entropy_coef_min": FINITE,
    "entropy_coef_max": FINITE,
    "entropy_coef_delta": NOT_NEGATIVE,
    "entropy_target": NOT_NEGATIVE,
    "multi_objective_aggregation": one_of("sum_then_normalize", "normalize_then_sum"),
    "normalize_advantages": FLAG,
    "reward_clip_range": optional((is_range, "a pair of numbers, the lower first")),
    "scale_rewards": one_of("group", "batch", "none"),
    "reward_weights": optional(list_of(FINITE)),
    "mask_truncated_completions": FLAG,
    "optim": one_of("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "sgd"),
    "learning_rate": NOT_NEGATIVE,
    "lr_scheduler_type": one_of(*SCHEDULES),
    "warmup_steps": NOT_NEGATIVE,
    "weight_decay": NOT_NEGATIVE,
    "adam_beta1": BELOW_ONE,
    "adam_beta2": BELOW_ONE,
    "adam_epsilon": POSITIVE,
    "max_grad_norm": optional(NOT_NEGATIVE),
    "dynamic_sampling_tries": whole(0),
    "reward_timeout": optional(POSITIVE),
    "reward_failure": one_of("raise", "none"),
    "max_skipped_steps": whole(0),
    "save_strategy": one_of("no", "steps"),
    "save_steps": whole(1),
    "save_minutes": optional(POSITIVE),
    "save_total_limit": optional(whole(0)),
    "save_logs": optional(FLAG),
    "log_completions": FLAG,
    "num_completions_to_print": optional(whole(0)),
    "use_vllm": FLAG,
    "vllm_mode": one_of("server", "colocate"),
    "vllm_server_port": whole(1),
    "vllm_server_timeout": NOT_NEGATIVE,
    "vllm_request_timeout": POSITIVE,
    "vllm_sync": one_of("auto", "adapter", "merged"),
    "vllm_sync_dir": optional(FOLDER),
    "vllm_max_gap": optional(POSITIVE),
    "vllm_importance_sampling_correction": FLAG,
    "vllm_importance_sampling_mode": one_of("token_truncate", "token_mask", "sequence_truncate", "sequence_mask"),
    "vllm_importance_sampling_clip_max": optional(POSITIVE),
    "vllm_importance_sampling_clip_min": optional(NOT_NEGATIVE),
}

CONVENTION_RULES: dict[str, Rule] = {
    "std_epsilon": NOT_NEGATIVE,
    "std_correction": (lambda value: whole(0)[0](value) and value < 2, "1 to divide by n - 1, or 0 to divide by n"),
    "truncated_in_baseline": FLAG,
    "empty_in_mean": FLAG,
    "kl_estimator": one_of("k3", "k2", "k1", "abs"),
    "kl_log_ratio_clamp": optional(POSITIVE),
    "kl_clamp": optional(POSITIVE),
    "metrics_by_micro_batch": FLAG,
}


def check_values(config: Any, rules: dict[str, Rule]) -> None:
    """Raise one error that lists every option of `config` that breaks its rule."""
    problems = [
        f"{name}={getattr(config, name)!r} is not supported: set it to {expected}."
        for name, (accepts, expected) in rules.items()
        if hasattr(config, name) and not accepts(getattr(config, name))
    ]
    if problems:
        raise ValueError("\n".join(problems))


def check_combinations(config: Any) -> None:
    if config.protected_tokens and config.max_prompt_length is None:
        raise ValueError("protected_tokens has no effect without max_prompt_length. Set both, or neither.")
    if config.sync_ref_model and not config.beta:
        raise ValueError("sync_ref_model=True needs a reference policy, and beta=0 has none. Set beta above 0.")
    if getattr(config, "use_adaptive_entropy", False) and config.entropy_coef_min > config.entropy_coef_max:
        raise ValueError(
            f"entropy_coef_min={config.entropy_coef_min} is above entropy_coef_max={config.entropy_coef_max}."
        )


def check_one_source(config: Any, sampler: Any, rollout_func: Any) -> None:
    sources = {"sampler": sampler, "rollout_func": rollout_func, "use_vllm": config.use_vllm}
    if len(given := [name for name, source in sources.items() if source]) > 1:
        raise ValueError(f"Both {given[0]} and {given[1]} were given, and each makes the rollouts. Pass one of them.")
    if rollout_func and config.max_prompt_length:
        raise ValueError("max_prompt_length cannot apply to a rollout_func, which tokenises its own prompts.")


def check_groups(completions_per_rollout: int, num_generations: int) -> None:
    if completions_per_rollout % num_generations:
        raise ValueError(
            f"A rollout of {completions_per_rollout} completions does not divide into groups of "
            f"num_generations={num_generations}. Make per_device_train_batch_size x gradient_accumulation_steps "
            f"(x steps_per_generation instead, if you set that) x the devices that share a batch a multiple of "
            f"{num_generations}."
        )
