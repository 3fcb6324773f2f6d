"""The options of the algorithm, under the names and with the meanings of `trl.GRPOConfig` and `trl.RLOOConfig`."""

from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Literal, get_args, get_origin

Correction = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]


@dataclass(kw_only=True)
class Conventions:
    """Where trainers differ on purpose. TRL has no such options, and these defaults give its updates."""

    std_epsilon: float = 1e-4  # Added to a standard deviation before dividing by it
    std_correction: int = 1  # A variance is over n minus this.
    truncated_in_baseline: bool = True  # A completion that is masked for being cut off still counts in its group.
    empty_in_mean: bool = True  # A completion with no tokens left still counts in a mean over completions.
    dropped_in_baseline: bool = False  # A completion that `selection` drops still counts in its group.
    dropped_in_loss: Literal["removed", "masked", "zeroed"] = "removed"  # See `Trainer.selection`.
    kl_estimator: Literal["k3", "k2", "k1", "abs"] = "k3"
    kl_log_ratio_clamp: float | None = None
    kl_clamp: float | None = None
    kl_clamp_after_ratio: bool = False  # `kl_clamp` limits the estimate times its ratio, and not the estimate.
    decay_all_weights: bool = False  # Biases and norms too, as in `AdamW(model.parameters())`
    metrics_by_micro_batch: bool = False  # Log the mean of each micro-batch's mean as TRL does, and not of all tokens.


@dataclass
class BaseConfig(Conventions):
    """What GRPO and RLOO share. Batch sizes count completions, not prompts."""

    seed: int = 42
    bf16: bool = False
    use_cpu: bool = False

    num_generations: int = 8  # The size of a group
    per_device_train_batch_size: int = 8  # The size of a micro-batch
    gradient_accumulation_steps: int = 1  # Micro-batches in a step
    steps_per_generation: int | None = None  # Micro-batches in a rollout. By default one step's, which is on-policy.
    num_iterations: int = 1  # Passes over a rollout
    num_train_epochs: float = 3.0
    max_steps: int = -1
    shuffle_dataset: bool = True

    max_completion_length: int = 512
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    epsilon: float = 0.2
    epsilon_high: float | None = None
    beta: float = 0.0
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    reward_weights: list[float] | None = None
    mask_truncated_completions: bool = False

    optim: Literal["adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "sgd"] = "adamw_torch"
    learning_rate: float = 1e-6
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: dict[str, Any] | None = None
    warmup_steps: float = 0
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    max_grad_norm: float = 1.0

    _: KW_ONLY
    max_prompt_length: int | None = None
    protected_tokens: list[int] | None = None  # Never cut from a prompt
    dynamic_sampling_tries: int = 0  # More rollouts, at most, from which to replace the groups of equal rewards

    def __post_init__(self) -> None:
        for option in fields(self):
            if get_origin(option.type) is Literal and getattr(self, option.name) not in get_args(option.type):
                raise ValueError(f"{option.name} must be one of {get_args(option.type)}.")
        if min(self.temperature, self.gradient_accumulation_steps, self.num_iterations) <= 0 or self.beta < 0:
            raise ValueError("temperature, gradient_accumulation_steps and num_iterations must be > 0, and beta >= 0.")
        if (size := self.completions_per_rollout) % max(self.num_generations, 1) or self.num_generations < 2:
            raise ValueError(f"num_generations must be 2 or more, and divide a rollout's {size} completions.")

    @property
    def micro_batch_size(self) -> int:
        return self.per_device_train_batch_size

    @property
    def micro_batches_per_rollout(self) -> int:
        return self.steps_per_generation or self.gradient_accumulation_steps

    @property
    def completions_per_rollout(self) -> int:
        return self.micro_batch_size * self.micro_batches_per_rollout

    @property
    def prompts_per_rollout(self) -> int:
        return self.completions_per_rollout // self.num_generations


@dataclass
class Config(BaseConfig):
    scale_rewards: Literal["group", "batch", "none"] = "group"
    multi_objective_aggregation: Literal["sum_then_normalize", "normalize_then_sum"] = "sum_then_normalize"

    loss_type: str = "dapo"  # Any in `losses.LOSS_TYPES`
    importance_sampling_level: Literal["token", "sequence"] = "token"
    delta: float | None = None
    sapo_temperature_pos: float = 1.0
    sapo_temperature_neg: float = 1.05
    vespo_k_pos: float = 2.0
    vespo_lambda_pos: float = 3.0
    vespo_k_neg: float = 3.0
    vespo_lambda_neg: float = 2.0
    off_policy_mask_threshold: float | None = None
    use_bias_correction_kl: bool = True

    top_entropy_quantile: float = 1.0
    entropy_coef: float = 0.0
    use_adaptive_entropy: bool = False
    entropy_coef_min: float = 0.0
    entropy_coef_max: float = 1.0
    entropy_coef_delta: float = 0.005
    entropy_target: float = 0.2

    vllm_importance_sampling_correction: bool = True  # For any sampler that gives its log-probs
    vllm_importance_sampling_mode: Correction = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.scale_rewards, bool):
            self.scale_rewards = "group" if self.scale_rewards else "none"
        if self.loss_type == "cispo" and self.epsilon_high is None:
            self.epsilon_high = 5.0  # There it caps the ratio itself, and not its distance from 1.
        super().__post_init__()


@dataclass
class RLOOConfig(BaseConfig):
    """RLOO (arXiv:2402.14740) is the same loop, with a whole completion as the action and the KL in its reward."""

    num_generations: int = 2
    beta: float = 0.05
    normalize_advantages: bool = False
    reward_clip_range: tuple[float, float] | None = None
