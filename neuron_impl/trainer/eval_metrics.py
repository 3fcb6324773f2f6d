"""The metrics of an evaluation, pooled so that they do not depend on its batch size."""

import math
import re
from collections.abc import Callable, Iterable

from ..algorithm.advantages import Rewards, advantages_of
from ..algorithm.metrics import MetricMeans, token_metrics
from ..options import NeuronOptions
from ..rollout.generate import Rollout
from ..torch_private import tree_map
from ..training.state import RunState
from ..training.step import Update, Updater
from ..types import Trajectory

# How a metric that is not a mean is pooled, by the last word of its name
POOLED_BY: dict[str, Callable[[Iterable[float]], float]] = {"loss": math.fsum, "min": min, "max": max}


def measure(rollout: Rollout, batches: Iterable[range], updater: Updater, run: RunState) -> dict[str, float]:
    """The metrics of an update on `rollout`. They are taken group by group and then pooled, to hold little memory."""
    config, (groups, size, _) = updater.config, rollout.rewards.values_PGF.shape
    updater.weigh_tokens(rollout.trajectories, len(rollout.trajectories), scale=1)
    kl_in_reward = config.algorithm == "rloo" and config.beta > 0  # Its advantages wait for each batch's log-probs.
    advantages = [] if kl_in_reward else advantages_of(rollout.rewards, config).tolist()
    means = MetricMeans()
    by_group: list[dict[str, float]] = []
    for batch in batches:
        rows = slice(batch.start * size, batch.stop * size)
        rewards = rollout.rewards._replace(values_PGF=rollout.rewards.values_PGF[batch.start : batch.stop])
        part = Rollout(rollout.trajectories[rows], rewards, 0, {}, advantages=advantages[rows])
        update = updater.measure(part, run, groups)
        means.add({"padding_ratio": update.metrics["padding_ratio"]}, weight=len(batch))
        if tokens := counted_tokens(update.samples):
            means.add(part.trained_metrics, weight=tokens)
        for start in range(0, len(update.samples), size):
            group = update.samples[start : start + size]
            found = group_metrics(update, start, size, config)
            means.add({name: found[name] for name in update.values_BT.by_completion})
            by_token = {name: value for name, value in found.items() if name not in update.values_BT.by_completion}
            if tokens := counted_tokens(group):
                means.add(by_token, weight=tokens)
            by_group.append(found)
    metrics = dict.fromkeys(by_group[0], 0.0) | means.take()
    for name in by_group[0]:
        if pool := POOLED_BY.get(re.split("[/_]", name)[-1]):
            metrics[name] = pool(found[name] for found in by_group)
    return metrics


def group_metrics(update: Update, start: int, size: int, config: NeuronOptions) -> dict[str, float]:
    rows = slice(start, start + size)
    width = max(len(trajectory.counted) for trajectory in update.samples[rows])
    values_GT = tree_map(lambda values_BT: values_BT[rows, :width], update.values_BT)
    metrics = token_metrics(values_GT, update.samples[rows], config)
    return {name: value for name, value in metrics.items() if name in update.metrics}


def counted_tokens(trajectories: list[Trajectory]) -> int:
    return sum(sum(trajectory.counted) for trajectory in trajectories)


def pass_at_k(rewards: Rewards, threshold: float) -> dict[str, float]:
    """The chance that one of k completions passes, by the unbiased estimator of arXiv:2107.03374."""
    totals_PG, scored_PG = rewards.combined()
    size, failures = totals_PG.shape[1], (~(scored_PG & (totals_PG >= threshold))).sum(1).tolist()
    return {
        f"pass@{k}": sum(1 - math.comb(failed, k) / math.comb(size, k) for failed in failures) / len(failures)
        for k in sorted({size, *(2**power for power in range(size.bit_length()))})
    }
