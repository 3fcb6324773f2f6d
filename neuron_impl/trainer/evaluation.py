"""Sampling and scoring a held-out dataset."""

import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grpo_runtime.data import check_dataset

from ..algorithm.advantages import Rewards
from ..algorithm.metrics import MetricMeans
from ..options import NeuronOptions
from ..rollout.generate import RolloutGenerator
from ..rollout.prompts import PromptEncoder
from ..training.state import RunState
from ..training.step import Updater

# Evaluation numbers its rollouts from here each time, so two evaluations differ only by the weights.
FIRST_ROLLOUT = 1 << 48


class EvalSet(NamedTuple):
    dataset: Any
    size: int
    prompt_lengths: list[int]  # One for each bucket in use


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
                self.checked[name] = EvalSet(dataset, len(dataset), self.encoder.check(dataset, "eval_dataset"))
        return {name: self.checked[name] for name in named}


def eval_batch_shape(config: NeuronOptions) -> tuple[int, int]:
    """The prompts that are evaluated at once, and the completions of each."""
    group_size = config.num_generations_eval or config.num_generations
    return max(config.per_device_eval_batch_size * config.world_size // group_size, 1), group_size


def evaluate(dataset: Any, generator: RolloutGenerator, updater: Updater, run: RunState) -> dict[str, float]:
    config = updater.config
    means, started, (prompts, _) = MetricMeans(), time.perf_counter(), eval_batch_shape(config)
    for start in range(0, len(dataset), prompts):
        examples = [dataset[index] for index in range(start, min(start + prompts, len(dataset)))]
        rollout = generator(examples, FIRST_ROLLOUT + start, run.progress)
        passes = pass_at_k(rollout.rewards, config.eval_pass_threshold)
        means.add(updater.measure(rollout, run) | passes, weight=len(examples))
    return means.take() | {"runtime": time.perf_counter() - started}


def pass_at_k(rewards: Rewards, threshold: float) -> dict[str, float]:
    """The chance that one of k completions passes, by the unbiased estimator of arXiv:2107.03374."""
    totals_PG, scored_PG = rewards.combined()
    size, failures = totals_PG.shape[1], (~(scored_PG & (totals_PG >= threshold))).sum(1).tolist()
    return {
        f"pass@{k}": sum(1 - math.comb(failed, k) / math.comb(size, k) for failed in failures) / len(failures)
        for k in sorted({size, *(2**power for power in range(size.bit_length()))})
    }
