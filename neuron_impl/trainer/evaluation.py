"""Sampling and scoring a held-out dataset."""

import math
import time
from typing import Any

from ..algorithm.advantages import Rewards
from ..algorithm.metrics import MetricMeans
from ..rollout.generate import RolloutMaker
from ..training.state import RunState
from ..training.step import Updater

# Evaluation numbers its rollouts from here each time, so two evaluations differ only by the weights.
FIRST_ROLLOUT = 1 << 48


def batch_of(config: Any) -> tuple[int, int]:
    """The prompts that are evaluated at once, and the completions of each."""
    group_size = config.num_generations_eval or config.num_generations
    return max(config.per_device_eval_batch_size * config.world_size // group_size, 1), group_size


def evaluate(dataset: Any, roll_out: RolloutMaker, updater: Updater, run: RunState) -> dict[str, float]:
    means, started, (prompts, _) = MetricMeans(), time.perf_counter(), batch_of(updater.config)
    for start in range(0, len(dataset), prompts):
        rows = [dataset[index] for index in range(start, min(start + prompts, len(dataset)))]
        rollout = roll_out(rows, FIRST_ROLLOUT + start, run.progress)
        passes = pass_at_k(rollout.rewards, updater.config.eval_pass_threshold)
        means.add(updater.measure(rollout, run) | passes, weight=len(rows))
    return means.take() | {"runtime": time.perf_counter() - started}


def pass_at_k(rewards: Rewards, threshold: float) -> dict[str, float]:
    """The chance that one of k completions passes, by the unbiased estimator of arXiv:2107.03374."""
    totals_PG, scored_PG = rewards.combined()
    size, failures = totals_PG.shape[1], (~(scored_PG & (totals_PG >= threshold))).sum(1).tolist()
    return {
        f"pass@{k}": sum(1 - math.comb(failed, k) / math.comb(size, k) for failed in failures) / len(failures)
        for k in sorted({size, *(2**power for power in range(size.bit_length()))})
    }
