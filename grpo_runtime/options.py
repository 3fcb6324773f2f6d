"""The options that both trainers take. Each annotation is both the type that mypy checks and the rule for a value.

These are protocols, since one trainer's config extends TRL's and the other's must not. Frozen makes them read-only.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Protocol, TypeGuard

from pydantic import AfterValidator, Field

from .validation import (
    BelowOne,
    Count,
    Finite,
    Folder,
    Fraction,
    NotNegative,
    Positive,
    PositiveCount,
    at_least,
    finite,
    rules_of,
)


def not_zero(steps: int) -> int:
    if not steps:
        raise ValueError
    return steps


def ordered_pair(ends: list[float]) -> list[float]:
    if len(ends) != 2 or not ends[0] <= ends[1]:
        raise ValueError
    return ends


MaxSteps = Annotated[
    int, Field(ge=-1, description="at least 1, or -1 to go by num_train_epochs"), AfterValidator(not_zero)
]
Range = Annotated[list[float], Field(description="a pair of numbers, the lower first"), AfterValidator(ordered_pair)]
Schedule = Literal[
    "linear",
    "cosine",
    "cosine_with_restarts",
    "polynomial",
    "constant",
    "constant_with_warmup",
    "inverse_sqrt",
    "cosine_with_min_lr",
    "cosine_warmup_with_min_lr",
    "warmup_stable_decay",
]


@dataclass(frozen=True)
class Options(Protocol):
    """What GRPO and RLOO share."""

    output_dir: Folder
    seed: Count
    bf16: bool | None
    use_cpu: bool

    # Batches
    num_generations: Annotated[int, at_least(2)]
    per_device_train_batch_size: PositiveCount
    gradient_accumulation_steps: PositiveCount
    steps_per_generation: PositiveCount | None
    num_iterations: PositiveCount
    num_train_epochs: Positive
    max_steps: MaxSteps
    shuffle_dataset: bool | None

    # Prompts and memory
    max_prompt_length: PositiveCount | None
    protected_tokens: Annotated[list[Count], Field(description="a list of token ids")] | None
    chat_template_kwargs: dict[Any, Any] | None
    activation_offloading: bool
    fsdp: bool | None
    tensor_parallel_size: PositiveCount

    # Sampling
    max_completion_length: PositiveCount
    temperature: Positive
    top_k: Count | None
    top_p: Annotated[float, finite("above 0 and at most 1", gt=0, le=1)]
    min_p: Fraction | None

    # Objective
    epsilon: NotNegative
    epsilon_high: NotNegative | None
    beta: NotNegative
    sync_ref_model: bool
    ref_model_mixup_alpha: Fraction
    ref_model_sync_steps: PositiveCount
    mask_truncated_completions: bool

    # Optimizer
    optim: Literal["adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "sgd"]
    learning_rate: NotNegative
    lr_scheduler_type: Schedule
    warmup_steps: NotNegative
    weight_decay: NotNegative
    adam_beta1: BelowOne
    adam_beta2: BelowOne
    adam_epsilon: Positive
    max_grad_norm: NotNegative | None

    # Rewards
    reward_weights: Annotated[list[Finite], Field(min_length=1)] | None
    dynamic_sampling_tries: Count
    reward_timeout: Positive | None
    reward_failure: Literal["raise", "none"]

    # Checkpoints and logs
    max_skipped_steps: Count
    save_strategy: Literal["no", "steps", "epoch"]
    save_steps: NotNegative
    save_minutes: Positive | None
    save_total_limit: Count | None
    save_logs: bool | None
    log_completions: bool
    num_completions_to_print: Count | None

    # vLLM. `vllm.options` checks the address, and repeats it in no error, as it may hold a password.
    use_vllm: bool
    vllm_mode: Literal["server", "colocate"]
    vllm_server_base_url: Any
    vllm_server_host: Any
    vllm_server_port: PositiveCount
    vllm_server_timeout: NotNegative
    vllm_request_timeout: Positive
    vllm_sync: Literal["auto", "adapter", "merged"]
    vllm_sync_dir: Folder | None
    vllm_max_gap: Positive | None
    # For a server that the run starts
    vllm_python: Folder | None
    vllm_gpu_memory_utilization: Annotated[float, finite("above 0 and at most 1", gt=0, le=1)]
    vllm_tensor_parallel_size: PositiveCount
    vllm_max_model_length: PositiveCount | None

    @property
    def micro_batch_size(self) -> int:
        """Over all devices."""


@dataclass(frozen=True)
class GRPOOptions(Options, Protocol):
    scale_rewards: Literal["group", "batch", "none"]
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"]

    loss_type: str  # Each trainer has a registry of them.
    importance_sampling_level: Literal["token", "sequence"]
    delta: Positive | None
    sapo_temperature_pos: Positive
    sapo_temperature_neg: Positive
    vespo_k_pos: NotNegative
    vespo_lambda_pos: NotNegative
    vespo_k_neg: NotNegative
    vespo_lambda_neg: NotNegative
    off_policy_mask_threshold: NotNegative | None
    use_bias_correction_kl: bool

    top_entropy_quantile: Fraction
    entropy_coef: Finite
    use_adaptive_entropy: bool
    entropy_coef_min: Finite
    entropy_coef_max: Finite
    entropy_coef_delta: NotNegative
    entropy_target: NotNegative

    max_tool_calling_iterations: Count | None
    tool_timeout: Positive | None
    parallel_tools: bool

    vllm_importance_sampling_correction: bool
    vllm_importance_sampling_mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]
    vllm_importance_sampling_clip_max: Positive | None
    vllm_importance_sampling_clip_min: NotNegative | None


@dataclass(frozen=True)
class RLOOOptions(Options, Protocol):
    normalize_advantages: bool
    reward_clip_range: Range | None


@dataclass(frozen=True)
class Conventions(Protocol):
    """Where trainers differ on purpose. The reference takes these as options, and a subject declares them."""

    std_epsilon: NotNegative
    std_correction: Annotated[int, Field(ge=0, le=1, description="1 to divide by n - 1, or 0 to divide by n")]
    truncated_in_baseline: bool
    empty_in_mean: bool
    dropped_in_baseline: bool
    dropped_in_loss: Literal["removed", "masked", "zeroed"]
    kl_estimator: Literal["k3", "k2", "k1", "abs"]
    kl_log_ratio_clamp: Positive | None
    kl_clamp: Positive | None
    kl_clamp_after_ratio: bool
    decay_all_weights: bool
    metrics_by_micro_batch: bool


RULES = {**rules_of(GRPOOptions), **rules_of(RLOOOptions)}
CONVENTION_RULES = rules_of(Conventions)


def is_grpo(config: Options) -> TypeGuard[GRPOOptions]:
    return hasattr(config, "loss_type")


def check_combinations(config: Options) -> None:
    if config.protected_tokens and config.max_prompt_length is None:
        raise ValueError("protected_tokens has no effect without max_prompt_length. Set both, or neither.")
    if config.sync_ref_model and not config.beta:
        raise ValueError("sync_ref_model=True needs a reference policy, and beta=0 has none. Set beta above 0.")
    if is_grpo(config) and config.use_adaptive_entropy and config.entropy_coef_min > config.entropy_coef_max:
        raise ValueError(
            f"entropy_coef_min={config.entropy_coef_min} is above entropy_coef_max={config.entropy_coef_max}."
        )


def check_one_source(config: Options, sampler: object, rollout_func: object) -> None:
    if sampler and (rollout_func or config.use_vllm):
        other = "rollout_func" if rollout_func else "use_vllm"
        raise ValueError(f"Both sampler and {other} were given, and each makes the rollouts. Pass one of them.")
    if rollout_func and getattr(config, "vllm_overlap", False):
        raise ValueError("vllm_overlap cannot sample ahead for a rollout_func. Unset it.")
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
