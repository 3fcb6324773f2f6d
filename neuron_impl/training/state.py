"""Everything that changes during a run, apart from the weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler
from transformers import TrainerState

from grpo_runtime.monitor.health import SkippedSteps

from ..algorithm.entropy import EntropyControl
from ..algorithm.metrics import MetricMeans
from ..rollout.vllm import OverlappingSampler
from .device_batch import PackedBatch
from .loss_scale import LossScale
from .optimizer import StaticOptimizer


@dataclass
class RunState:
    """Sampling has no random state: the prompts and completions of a rollout follow from the seed and its number."""

    progress: TrainerState
    optimizer: StaticOptimizer
    schedule: LRScheduler
    reference_weights: list[Tensor]  # The trainable weights as they arrived. With LoRA, the adapter alone.
    entropy: EntropyControl
    rollouts_taken: int = 0
    batches: list[PackedBatch] = field(default_factory=list)  # The latest rollout
    batches_used: int = 0
    unlogged: MetricMeans = field(default_factory=MetricMeans)
    skips: SkippedSteps = field(default_factory=SkippedSteps)
    identity: dict[str, Any] = field(default_factory=dict)  # Of the base model and the data
    server: OverlappingSampler | None = None  # It may hold a rollout that was sampled ahead.
    loss_scale: LossScale = field(default_factory=LossScale)  # With fp16
    owes_evaluation: bool = False  # One is due after the latest step, and has not finished.

    def rewinder(self) -> Callable[[], None]:
        """What puts the run back as it now stands, after a step that has taken rollouts and then failed."""
        before = self.rollouts_taken, self.batches, self.batches_used, self.progress.num_input_tokens_seen
        unlogged = {name: list(entries) for name, entries in self.unlogged.entries.items()}

        def rewind() -> None:
            self.rollouts_taken, self.batches, self.batches_used, self.progress.num_input_tokens_seen = before
            self.unlogged.take()
            self.unlogged.entries.update(unlogged)

        return rewind
