"""The core's configs, with the options of a long run, and with every value checked."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, cast

from grpo_runtime.launch import data_parallel_size, launched_in_bf16, process_count
from grpo_runtime.options import CONVENTION_RULES, RULES, Options, check_combinations, check_groups
from grpo_runtime.validation import PositiveCount, check_values, from_json, one_of
from grpo_runtime.vllm.options import check_vllm_options

from .. import config
from ..losses import LOSS_TYPES

SaveStrategy = Literal["no", "steps"]


@dataclass
class OutputDir:
    """A base of its own, so that it is the first argument, as in TRL."""

    output_dir: str = "trainer_output"


@dataclass(kw_only=True)
class RunConfig(config.BaseConfig, OutputDir):
    # Memory and devices
    activation_offloading: bool = False
    fsdp: bool | None = None  # By default, whether accelerate launched the run with --use_fsdp
    tensor_parallel_size: int = 1

    # Rewards
    reward_timeout: float | None = None  # Seconds for one call. With it, each function runs in a forked process.
    reward_failure: Literal["raise", "none"] = "raise"  # "none" counts a call that fails as None for each completion.

    # Checkpoints and logs
    max_skipped_steps: int = 3  # In a row, for a gradient that is not finite
    save_strategy: SaveStrategy = "steps"
    save_steps: int = 500
    save_minutes: float | None = 30.0
    save_total_limit: int | None = None
    save_logs: bool | None = None  # By default, unless save_strategy is "no"
    resume_from_checkpoint: str | bool | None = None
    log_completions: bool = False
    num_completions_to_print: int | None = None

    # Sampling from a vLLM server
    use_vllm: bool = False
    vllm_mode: Literal["server", "colocate"] = "colocate"  # Without a URL, the run then starts a server.
    vllm_server_base_url: str | None = None
    vllm_server_host: str = "0.0.0.0"
    vllm_server_port: int = 8000
    vllm_server_timeout: float = 240.0
    vllm_request_timeout: float = 1200.0
    vllm_sync: Literal["auto", "adapter", "merged"] = "auto"
    vllm_sync_dir: str | None = None
    vllm_max_gap: float | None = None
    vllm_python: str | None = None  # That has vLLM, if this one does not
    vllm_gpu_memory_utilization: float = 0.3
    vllm_tensor_parallel_size: int = 1
    vllm_max_model_length: int | None = None

    # Tools
    max_tool_calling_iterations: int | None = None
    tool_timeout: float | None = 600.0  # Seconds for one call, after which the run is saved and stops
    parallel_tools: bool = True  # Each episode's run in a thread. Otherwise they take turns in the main thread.

    def __post_init__(self) -> None:
        for name in ("chat_template_kwargs", "lr_scheduler_kwargs"):
            setattr(self, name, from_json(name, getattr(self, name)))
        narrower: dict[str, Any] = {"save_strategy": SaveStrategy, "save_steps": PositiveCount}
        check_values(self, {**RULES, **CONVENTION_RULES, **narrower, "loss_type": one_of(LOSS_TYPES)})
        self.bf16 = self.bf16 or launched_in_bf16()
        check_combinations(self.runtime)
        check_vllm_options(self.runtime)
        check_groups(self.completions_per_rollout, self.num_generations)

    @property
    def runtime(self) -> Options:
        """This config, under the type that `grpo_runtime` takes."""
        return cast(Options, self)

    @property
    def data_parallel_size(self) -> int:
        return data_parallel_size(process_count(), self.tensor_parallel_size)

    @property
    def micro_batch_size(self) -> int:
        """Over all devices."""
        return self.per_device_train_batch_size * self.data_parallel_size


class FlagTypes:
    """`HfArgumentParser` makes each flag from an annotation, and cannot use those that these fields have."""

    if not TYPE_CHECKING:
        chat_template_kwargs: dict[str, Any] | str | None
        lr_scheduler_kwargs: dict[str, Any] | str | None
        resume_from_checkpoint: str | None
        reward_clip_range: list[float] | None


@dataclass
class GRPOConfig(FlagTypes, config.Config, RunConfig):
    """For `GRPOTrainer`."""


@dataclass
class RLOOConfig(FlagTypes, config.RLOOConfig, RunConfig):
    """For `RLOOTrainer`."""
