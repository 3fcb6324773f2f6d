"""Sampling and scoring a held-out dataset, on random numbers that are the same each time and not training's."""

from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from grpo_runtime.checkpoint.format import own_random_state

from ..algorithm.metrics import MetricMeans
from ..rollout.generate import Rollout, RolloutGenerator
from ..training.state import RunState

# Evaluation numbers its prompts from here each time, so two evaluations differ only by the weights.
FIRST_ROLLOUT = 1 << 48
SEEDED_BATCH = 8  # Whatever the batch size, the seeds are those of the default one.


def seed_keys(group_size: int, number: int, prompt: int) -> tuple[int, int]:
    place = (number - FIRST_ROLLOUT + prompt) % max(SEEDED_BATCH // group_size, 1)
    return number + prompt - place, place


def roll_out(dataset: Any, batches: Iterable[range], generator: RolloutGenerator, run: RunState) -> Rollout:
    """One rollout of all the batches. The random state and that of the rewards are left as they were."""
    generator = replace(generator, seed_keys=partial(seed_keys, generator.group_size))
    trajectories, rewards, logged = [], [], MetricMeans()
    with own_random_state(generator.config.seed), ExitStack() as stack:
        stack.callback(generator.rewards.rewinder())
        for batch in batches:
            examples = [dataset[index] for index in batch]
            number = FIRST_ROLLOUT + batch.start
            sampled, rewards_BF, metrics = generator.sample_and_score(examples, number, run.progress)
            trajectories += sampled
            rewards.append(rewards_BF)
            logged.add(metrics, weight=len(batch))
    means = logged.take()
    if "prompts/truncated" in means:
        means["prompts/truncated"] = round(means["prompts/truncated_ratio"] * len(dataset))
    return generator.assemble(trajectories, torch.cat(rewards), means)
