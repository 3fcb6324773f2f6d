"""Ahead-of-time compilation. Under `neuron_parallel_compile`, or in TorchNeuron's compile-only mode, no graph runs.

So the trainer meets every graph of the run on dummy rollouts. It calls no reward and no server, and writes nothing.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from transformers.trainer_utils import TrainOutput

from grpo_runtime.checkpoint.manager import CheckpointManager

from ..parallel.process_group import Ranks
from ..rollout.generate import RolloutGenerator
from .evaluation import EvalSet, eval_batch_shape
from .runner import TrainerHooks
from .warmup import Warmup

STREAM_ROWS = 1000  # That are read ahead, to find a stream's buckets


@dataclass
class Precompiler:
    hooks: TrainerHooks
    warmup: Warmup
    prompt_lengths: list[int]
    checkpoints: CheckpointManager
    ranks: Ranks

    def train(self, resume_from_checkpoint: str | bool | None) -> TrainOutput:
        with self.ranks.together("train"):
            self.warmup.compile_training(self.prompt_lengths)
            self.warmup.compile_saving()
            if self.hooks.eval_dataset is not None:
                self.hooks.evaluate()
        return TrainOutput(0, 0.0, {})

    def evaluate(self, eval_set: EvalSet, generator: RolloutGenerator) -> dict[str, float]:
        warmup = Warmup.of(generator, self.warmup.updater, self.warmup.run)
        prompts, _ = eval_batch_shape(warmup.config)
        for size in sorted({min(prompts, eval_set.size), eval_set.size % prompts} - {0}):  # The last may be short.
            warmup.compile_evaluation(eval_set.survey.prompt_lengths, size)
        return {}

    def serving(self) -> AbstractContextManager[None]:
        return nullcontext()

    def save_checkpoint(self) -> Path:
        return self.checkpoints.folder()

    def write(self, work: Callable[[], object]) -> None:
        """It would overwrite a real run's files with zeros."""
