"""Running a run's programs on made-up rollouts: to compile them ahead of time, or to see that they fit."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..algorithm.advantages import Rewards
from ..packing.planner import micro_batches_per_part
from ..rollout.generate import Rollout, Sample
from ..sampling.scheduler import LocalSampler
from ..training.state import RunState
from ..training.step import Updater


@dataclass
class Rehearsal:
    """It calls no reward function and no server, and decides nothing by a value from the device."""

    updater: Updater
    run: RunState
    sampler: Any  # Only the trainer's own has graphs.
    group_size: int

    def __post_init__(self) -> None:
        self.config, self.learner = self.updater.config, self.updater.learner

    def try_bucket(self, prompt_length: int) -> None:
        """Sample a token, and take the gradient of a row. The run stays as it was."""
        self.sample(prompt_length)
        self.learner.follow_model()
        size = micro_batches_per_part(self.config) * self.config.micro_batch_size
        row = self.updater.pack(self.samples(prompt_length, self.config.max_completion_length, size)).rows[0]
        self.learner.accumulate(self.learner.placement.zeros(), row)
        self.learner.backend.wait()

    def walk_training(self, prompt_lengths: list[int]) -> None:
        """Meet every graph of training. The weights are of no use afterwards."""
        count = self.config.generation_batch_size
        for rollout in self.rollouts(prompt_lengths, count):
            self.run.parts, self.run.parts_used = [], 0
            self.updater.update(self.run, lambda made=rollout: made, lambda: None)  # type: ignore[misc]
        if server := self.run.server:
            with server.policy.perturbed(0.5):
                server.policy.log_probs(server.probe)
            deque(server.policy.adapter() if server.sends_adapter else server.policy.merged(), maxlen=0)

    def walk_saving(self) -> None:
        """Gathering the weights takes graphs, where they are split."""
        placement = self.learner.placement
        if placement.ranks.topology.splits_weights or placement.ranks.topology.zero1:
            placement.download(placement.pieces())
            self.run.optimizer.state_dict()

    def walk_evaluation(self, prompt_lengths: list[int], prompts: int) -> None:
        for rollout in self.rollouts(prompt_lengths, prompts * self.group_size):
            self.updater.measure(rollout, self.run)

    def rollouts(self, prompt_lengths: list[int], count: int) -> Iterator[Rollout]:
        """One for each shape of row."""
        for prompt_length in prompt_lengths:
            self.sample(prompt_length)
            for size in self.config.row_buckets or [None]:
                if size is None or size >= prompt_length:
                    rewards_PGF = torch.zeros(count // self.group_size, self.group_size, 1, dtype=torch.float64)
                    with self.only_rows_of(size):
                        yield Rollout(self.samples(prompt_length, 1, count), Rewards(rewards_PGF, torch.ones(1)), 0, {})

    @contextmanager
    def only_rows_of(self, size: int | None) -> Iterator[None]:
        self.updater.planner.row_buckets = [size] if size else None
        try:
            yield
        finally:
            self.updater.planner.row_buckets = self.config.row_buckets

    def samples(self, prompt_length: int, length: int, count: int) -> list[Sample]:
        log_probs = [0.0] * length if self.config.use_vllm else None
        return [
            Sample([0] * prompt_length, [0] * length, [True] * length, sampler_log_probs=log_probs)
            for _ in range(count)
        ]

    def sample(self, prompt_length: int) -> None:
        if isinstance(self.sampler, LocalSampler) and not self.config.use_vllm:
            with self.learner.placement.gathered():
                self.sampler.rehearse(prompt_length)
