"""Everything that changes during a run, apart from the weights."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import TrainerState

from grpo_runtime.monitor.health import SkippedSteps

from ..algorithm.entropy import EntropyControl
from ..algorithm.metrics import MetricMeans
from .device_batch import Part
from .optimizer import StaticOptimizer


@dataclass
class RunState:
    """Sampling has no random state: the prompts and the samples of a rollout follow from the seed and its number."""

    progress: TrainerState
    optimizer: StaticOptimizer
    schedule: Any
    reference_weights: list[Tensor]  # The trainable weights as they arrived. With LoRA, the adapter alone.
    entropy: EntropyControl
    rollouts_taken: int = 0
    parts: list[Part] = field(default_factory=list)  # The latest rollout
    parts_used: int = 0
    unlogged: MetricMeans = field(default_factory=MetricMeans)
    skips: SkippedSteps = field(default_factory=SkippedSteps)
    identity: dict[str, Any] = field(default_factory=dict)  # Of the base model and the data
    server: Any = None  # It may hold a rollout that was sampled ahead.

    def rewinder(self) -> Callable[[], None]:
        """What puts the run back as it now stands, after a step that has taken rollouts and then failed."""
        before = self.rollouts_taken, self.parts, self.parts_used, self.progress.num_input_tokens_seen
        unlogged = {name: list(entries) for name, entries in self.unlogged.entries.items()}

        def rewind() -> None:
            self.rollouts_taken, self.parts, self.parts_used, self.progress.num_input_tokens_seen = before
            self.unlogged.take()
            self.unlogged.entries.update(unlogged)

        return rewind
