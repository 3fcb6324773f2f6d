"""The options of a run, under the names and with the meanings of `trl.GRPOConfig` and `trl.RLOOConfig`."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from grpo_runtime.launch import data_parallel_size, process_count
from grpo_runtime.options import CONVENTION_RULES, RULES, check_combinations, check_groups
from grpo_runtime.validation import check_values
from grpo_runtime.vllm.options import check_vllm_options

from .losses import LOSS_TYPES


@dataclass(kw_only=True)
class Conventions:
    """Where trainers differ on purpose. TRL has no such options, and these defaults give its updates."""

    std_epsilon: float = 1e-4  # Added to a standard deviation before dividing by it
    std_correction: int = 1  # A variance is over n minus this.
    truncated_in_baseline: bool = True  # A completion that is masked for being cut off still counts in its group.
    empty_in_mean: bool = True  # A completion with no tokens left still counts in a mean over completions.
    kl_estimator: str = "k3"
    kl_log_ratio_clamp: float | None = None
    kl_clamp: float | None = None
    metrics_by_micro_batch: bool = False  # Log the mean of each micro-batch's mean as TRL does, and not of all tokens.


@dataclass
class TrainingConfig(Conventions):
    """What GRPO and RLOO share."""

    output_dir: str = "trainer_output"
    seed: int = 42
    bf16: bool = False
    use_cpu: bool = False

    # Batches. Their sizes count completions, not prompts.
    num_generations: int = 8
    per_device_train_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    steps_per_generation: int | None = None
    num_iterations: int = 1
    num_train_epochs: float = 3.0
    max_steps: int = -1
    shuffle_dataset: bool = True

    # Sampling
    max_completion_length: int = 512
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    # Objective
    epsilon: float = 0.2
    epsilon_high: float | None = None
    beta: float = 0.0
    sync_ref_model: bool = False
    ref_model_mixup_alpha: float = 0.6
    ref_model_sync_steps: int = 512
    reward_weights: list[float] | None = None
    mask_truncated_completions: bool = False

    # Optimizer
    optim: str = "adamw_torch"
    learning_rate: float = 1e-6
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: dict[str, Any] | None = None
    warmup_steps: float = 0
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    max_grad_norm: float = 1.0

    # Prompts and memory
    _: KW_ONLY
    max_prompt_length: int | None = None
    protected_tokens: list[int] | None = None
    activation_offloading: bool = False
    fsdp: bool | None = None  # By default, whether accelerate launched the run with --use_fsdp
    tensor_parallel_size: int = 1

    # Rewards
    dynamic_sampling_tries: int = 0  # More rollouts, at most, from which to replace the groups of equal rewards
    reward_timeout: float | None = None  # Seconds for one call. With it, each function runs in a forked process.
    reward_failure: str = "raise"  # Or "none", to count a call that fails as None for each completion

    # Keeping the run
    max_skipped_steps: int = 3  # In a row, for a gradient that is not finite
    save_strategy: str = "steps"
    save_steps: int = 500
    save_minutes: float | None = 30.0
    save_total_limit: int | None = None
    save_logs: bool | None = None  # By default, unless save_strategy is "no"
    resume_from_checkpoint: str | bool | None = None
    log_completions: bool = False
    num_completions_to_print: int | None = None

    # Sampling from a vLLM server
    use_vllm: bool = False
    vllm_mode: str = "colocate"  # A URL implies "server", which is the one mode here.
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_request_timeout: float = 1200.0
    vllm_sync: str = "auto"
    vllm_sync_dir: str | None = None
    vllm_max_gap: float | None = None

    def __post_init__(self) -> None:
        check_values(
            self,
            {**RULES, **CONVENTION_RULES}
            | {"loss_type": Literal[*LOSS_TYPES], "save_strategy": Literal["no", "steps"]},
        )
        check_combinations(self)
        check_vllm_options(self)
        check_groups(self.completions_per_rollout, self.num_generations)

    @property
    def data_parallel_size(self) -> int:
        return data_parallel_size(process_count(), self.tensor_parallel_size)

    @property
    def micro_batch_size(self) -> int:
        """Over all devices."""
        return self.per_device_train_batch_size * self.data_parallel_size

    @property
    def micro_batches_per_rollout(self) -> int:
        return self.steps_per_generation or self.gradient_accumulation_steps

    @property
    def completions_per_rollout(self) -> int:
        return self.micro_batch_size * self.micro_batches_per_rollout


@dataclass
class GRPOConfig(TrainingConfig):
    scale_rewards: str = "group"
    multi_objective_aggregation: str = "sum_then_normalize"

    loss_type: str = "dapo"
    importance_sampling_level: str = "token"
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

    vllm_importance_sampling_correction: bool = True
    vllm_importance_sampling_mode: str = "sequence_mask"
    vllm_importance_sampling_clip_max: float | None = 3.0
    vllm_importance_sampling_clip_min: float | None = None

    def __post_init__(self) -> None:
        if isinstance(self.scale_rewards, bool):
            self.scale_rewards = "group" if self.scale_rewards else "none"
        if self.loss_type == "cispo" and self.epsilon_high is None:
            self.epsilon_high = 5.0  # There it caps the ratio itself, and not its distance from 1.
        super().__post_init__()


@dataclass
class RLOOConfig(TrainingConfig):
    num_generations: int = 2
    beta: float = 0.05
    normalize_advantages: bool = False
    reward_clip_range: tuple[float, float] | None = None
