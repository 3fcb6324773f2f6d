"""Held-out datasets, and the evaluation of one in batches."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grpo_runtime.data import check_dataset

from ..options import NeuronOptions
from ..rollout.generate import RolloutGenerator
from ..rollout.prompts import PromptEncoder
from ..training.state import RunState
from ..training.step import Updater
from .eval_metrics import measure, pass_at_k
from .eval_rollout import roll_out
from .survey import Survey, survey


class EvalSet(NamedTuple):
    dataset: Any
    size: int
    survey: Survey


@dataclass
class EvalSets:
    """Checks a dataset when it is first seen, and not again at each evaluation."""

    encoder: PromptEncoder
    checked: dict[str, EvalSet] = field(default_factory=dict)

    def __call__(self, given: Any, prefix: str) -> dict[str, EvalSet]:
        """`given` is a dataset or a dict of them. Gives each under the prefix of its metrics."""
        named = {f"{prefix}_{key}": each for key, each in given.items()} if isinstance(given, dict) else {prefix: given}
        for name, dataset in named.items():
            known = self.checked.get(name)
            if not known or known.dataset is not dataset or known.size != len(dataset):
                check_dataset(dataset, 1, "eval_dataset")
                self.checked[name] = EvalSet(dataset, len(dataset), survey(dataset, "eval_dataset", self.encoder))
        return {name: self.checked[name] for name in named}


def eval_batch_shape(config: NeuronOptions) -> tuple[int, int]:
    """The prompts that are evaluated at once, and the completions of each."""
    group_size = config.num_generations_eval or config.num_generations
    return max(config.per_device_eval_batch_size * config.world_size // group_size, 1), group_size


def evaluate(
    dataset: Any, generator: RolloutGenerator, updater: Updater, run: RunState, stop_if_signalled: Callable[[], None]
) -> dict[str, float]:
    """The dataset counts as one rollout, so the batch size decides only how much is on the device at once."""
    config, started = updater.config, time.perf_counter()
    prompts, _ = eval_batch_shape(config)
    batches = [range(start, min(start + prompts, len(dataset))) for start in range(0, len(dataset), prompts)]

    def in_turn() -> Iterator[range]:
        for batch in batches:
            yield batch
            stop_if_signalled()

    rollout = roll_out(dataset, in_turn(), generator, run)
    metrics = measure(rollout, in_turn(), updater, run) | rollout.metrics
    metrics |= pass_at_k(rollout.rewards, config.eval_pass_threshold) | {"runtime": time.perf_counter() - started}
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
