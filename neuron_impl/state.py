"""Everything that changes during a run, apart from the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from transformers import TrainerState

from reference.serving import EngineError

from .batches import Part
from .entropy import EntropyControl
from .metrics import MetricMeans
from .optimizer import StaticOptimizer


@dataclass
class RunState:
    """There is no random state: the prompts and the samples of a rollout follow from the seed and its number."""

    progress: TrainerState
    optimizer: StaticOptimizer
    schedule: Any
    reference_weights: list[Tensor]  # The trainable weights as they arrived. With LoRA, the adapter alone.
    entropy: EntropyControl
    rollouts_taken: int = 0
    parts: list[Part] = field(default_factory=list)  # The latest rollout
    parts_used: int = 0
    unlogged: MetricMeans = field(default_factory=MetricMeans)
    server: Any = None  # It may hold a rollout that was sampled ahead.

    @contextmanager
    def rewound_on_error(self) -> Iterator[None]:
        """A step may fail on its second rollout. Its gradient is lost, so what it has used must be used again."""
        before = self.rollouts_taken, self.parts, self.parts_used, self.progress.num_input_tokens_seen
        unlogged = deepcopy(self.unlogged) if self.server else self.unlogged
        try:
            yield
        except EngineError:
            self.rollouts_taken, self.parts, self.parts_used, self.progress.num_input_tokens_seen = before
            self.unlogged = unlogged
            raise
