"""Sampling and scoring a held-out dataset."""

import math
import re
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from grpo_runtime.checkpoint.format import own_random_state
from grpo_runtime.data import check_dataset

from ..algorithm.advantages import Rewards, advantages_of
from ..algorithm.metrics import MetricMeans, token_metrics
from ..options import NeuronOptions
from ..rollout.generate import Rollout, RolloutGenerator
from ..rollout.prompts import PromptEncoder
from ..torch_private import tree_map
from ..training.state import RunState
from ..training.step import Update, Updater
from ..types import Trajectory

# Evaluation numbers its prompts from here each time, so two evaluations differ only by the weights.
FIRST_ROLLOUT = 1 << 48
SEEDED_BATCH = 8  # Whatever the batch size, the seeds are those of the default one.
# How a metric that is not a mean is pooled, by the last word of its name
POOLED_BY: dict[str, Callable[[Iterable[float]], float]] = {"loss": math.fsum, "min": min, "max": max}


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

    def seed_keys(number: int, prompt: int) -> tuple[int, int]:
        place = (number - FIRST_ROLLOUT + prompt) % max(SEEDED_BATCH // generator.group_size, 1)
        return number + prompt - place, place

    with own_random_state(config.seed), ExitStack() as stack:
        stack.callback(generator.rewards.rewinder())
        whole = roll_out(dataset, in_turn(), replace(generator, seed_keys=seed_keys), run)
    metrics = measure(whole, in_turn(), updater, run) | whole.metrics
    metrics |= pass_at_k(whole.rewards, config.eval_pass_threshold) | {"runtime": time.perf_counter() - started}
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def roll_out(dataset: Any, batches: Iterable[range], generator: RolloutGenerator, run: RunState) -> Rollout:
    trajectories, rewards, logged = [], [], MetricMeans()
    for batch in batches:
        examples = [dataset[index] for index in batch]
        sampled, rewards_BF, metrics = generator.sample_and_score(examples, FIRST_ROLLOUT + batch.start, run.progress)
        trajectories += sampled
        rewards.append(rewards_BF)
        logged.add(metrics, weight=len(batch))
    means = logged.take()
    if "prompts/truncated" in means:
        means["prompts/truncated"] = round(means["prompts/truncated_ratio"] * len(dataset))
    return generator.assemble(trajectories, torch.cat(rewards), means)


def measure(whole: Rollout, batches: Iterable[range], updater: Updater, run: RunState) -> dict[str, float]:
    """The metrics of an update on `whole`. They are taken group by group and then pooled, to hold little memory."""
    config, (groups, size, _) = updater.config, whole.rewards.values_PGF.shape
    updater.weigh_tokens(whole.trajectories, len(whole.trajectories), scale=1)
    kl_in_reward = config.algorithm == "rloo" and config.beta > 0  # Its advantages wait for each batch's log-probs.
    advantages = [] if kl_in_reward else advantages_of(whole.rewards, config).tolist()
    means = MetricMeans()
    by_group: list[dict[str, float]] = []
    for batch in batches:
        rows = slice(batch.start * size, batch.stop * size)
        rewards = whole.rewards._replace(values_PGF=whole.rewards.values_PGF[batch.start : batch.stop])
        part = Rollout(whole.trajectories[rows], rewards, 0, {}, advantages=advantages[rows])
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
