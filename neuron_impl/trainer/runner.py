"""What a trainer's public methods delegate to. The choice between the two kinds is made once, as it is built."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from transformers.trainer_utils import TrainOutput

from ..rollout.generate import RolloutGenerator
from .evaluation import EvalSet


class Runner(Protocol):
    """`TrainingLoop`, or `Precompiler` in a process that only extracts graphs."""

    def train(self, resume_from_checkpoint: str | bool | None) -> TrainOutput: ...

    def evaluate(self, eval_set: EvalSet, generator: RolloutGenerator) -> dict[str, float]: ...

    def serving(self) -> AbstractContextManager[None]:
        """Around anything that samples."""

    def save_checkpoint(self) -> Path: ...

    def write(self, work: Callable[[], object]) -> None:
        """`work` writes files."""


class TrainerHooks(Protocol):
    """The trainer's methods that a runner calls back, since a subclass may override them as it would TRL's."""

    eval_dataset: object

    def evaluate(self) -> dict[str, float]: ...

    def log(self, logs: dict[str, float]) -> None: ...

    def save_checkpoint(self) -> Path: ...

    def load_checkpoint(self, folder: str | Path | bool) -> None: ...
