"""Warm-up: running a run's programs on dummy rollouts, to compile them ahead of time or to see that they fit."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ..algorithm.advantages import Rewards
from ..packing.planner import micro_batches_packed_together
from ..rollout.generate import Rollout, RolloutGenerator
from ..sampling.scheduler import LocalSampler
from ..sampling.turns import EpisodeSampler
from ..training.state import RunState
from ..training.step import Updater
from ..types import Trajectory


@dataclass
class Warmup:
    """It calls no reward function and no server, and decides nothing by a value from the device."""

    updater: Updater
    run: RunState
    sampler: LocalSampler | EpisodeSampler | None  # No other kind has graphs.
    group_size: int

    @classmethod
    def of(cls, generator: RolloutGenerator, updater: Updater, run: RunState) -> "Warmup":
        is_local = isinstance(generator.sampler, LocalSampler) and not (generator.rollout_func or generator.server)
        sampler: Any = generator.episode_sampler or generator.sampler
        return cls(updater, run, sampler if is_local else None, generator.group_size)

    def __post_init__(self) -> None:
        updater = self.updater
        self.config, self.learner, self.packer = updater.config, updater.learner, updater.packer
        self.placement, self.planner = updater.placement, self.packer.planner

    def try_bucket(self, prompt_length: int) -> None:
        """Sample a token, and take the gradient of a row. The run stays as it was."""
        config = self.config
        self.sample(prompt_length)
        self.learner.follow_model()
        size = micro_batches_packed_together(config) * config.micro_batch_size
        trajectories = self.trajectories(prompt_length, config.max_completion_length, size)
        batch = self.packer.pack(trajectories, steps=self.run.progress.max_steps)
        self.updater.weigh_routers(batch)
        self.learner.accumulate(self.placement.zeros(), batch.rows[0])
        self.placement.backend.wait()

    def compile_training(self, prompt_lengths: list[int]) -> None:
        """Meet every graph of training. The weights are of no use afterwards."""
        for rollout in self.rollouts(prompt_lengths, self.config.generation_batch_size):
            self.step_on(rollout)
        if server := self.run.server:
            with server.policy.perturbed(0.5):
                server.policy.log_probs(server.probe)
            deque(server.policy.adapter() if server.sends_adapter else server.policy.merged(), maxlen=0)

    def compile_saving(self) -> None:
        """An all-gather of sharded weights or optimizer state takes graphs."""
        placement = self.placement
        if placement.topology.splits_weights or placement.topology.zero1:
            placement.gather_to_host(placement.shards())
            self.run.optimizer.state_dict()

    def compile_evaluation(self, prompt_lengths: list[int], prompts: int) -> None:
        for rollout in self.rollouts(prompt_lengths, prompts * self.group_size):
            self.updater.measure(rollout, self.run)

    def step_on(self, rollout: Rollout) -> None:
        self.run.batches, self.run.batches_used = [], 0
        self.updater.update(self.run, next_rollout=lambda: rollout, before_step=lambda: None)

    def rollouts(self, prompt_lengths: list[int], count: int) -> Iterator[Rollout]:
        """One for each shape of row."""
        for prompt_length in prompt_lengths:
            self.sample(prompt_length)
            for size in self.config.row_buckets or [0]:
                if not size or size >= prompt_length:
                    rewards_PGF = torch.zeros(count // self.group_size, self.group_size, 1, dtype=torch.float64)
                    rewards = Rewards(rewards_PGF, torch.ones(1))
                    with self.only_rows_of(size):
                        yield Rollout(self.trajectories(prompt_length, 1, count), rewards, 0, {})

    @contextmanager
    def only_rows_of(self, size: int) -> Iterator[None]:
        """With 0, the planner chooses."""
        self.planner.row_buckets = [size] if size else None
        try:
            yield
        finally:
            self.planner.row_buckets = self.config.row_buckets

    def trajectories(self, prompt_length: int, length: int, count: int) -> list[Trajectory]:
        log_probs = [0.0] * length if self.run.server else None
        return [
            Trajectory([0] * prompt_length, [0] * length, [True] * length, sampler_log_probs=log_probs)
            for _ in range(count)
        ]

    def sample(self, prompt_length: int) -> None:
        if self.sampler:
            with self.placement.gathered():
                self.sampler.warm_up(prompt_length)
