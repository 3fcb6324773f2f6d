"""The policy as the weight sync sees it: weights to send to vLLM, and log-probs to check the server against."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from ..model.export import WeightExport
from ..types import Trajectory
from .device_batch import Packer
from .programs import Learner

LONGEST_PROBE = 32


class ServedPolicy(WeightExport):
    def __init__(self, learner: Learner, packer: Packer) -> None:
        super().__init__(learner.model, learner.placement)
        self.learner, self.backend = learner, learner.backend
        self.is_fp32 = not learner.policy.half_type and all(
            weight.element_size() >= 4 for weight in self.model.parameters()
        )
        self.longest_probe = min(packer.planner.max_row_tokens or LONGEST_PROBE, LONGEST_PROBE)
        # A row of training's may be a hundred times as long as the probe.
        self.packer = replace(packer, planner=packer.planner.for_one_sequence(self.longest_probe), micro_batch_size=0)

    def log_probs(self, tokens: list[int]) -> list[float]:
        self.learner.follow_model()
        batch = self.packer.pack([Trajectory(tokens[:1], tokens[1:], [True] * len(tokens[1:]))])
        (log_probs_T,) = batch.by_trajectory(self.backend.download([self.learner.score(row)[0] for row in batch.rows]))
        return log_probs_T.tolist()

    @contextmanager
    def perturbed(self, fraction: float) -> Iterator[None]:
        generator = torch.Generator().manual_seed(0)
        shapes = map(self.placement.full_shape, self.placement.weights)
        noise = self.placement.shards_from_host(torch.randn(shape, generator=generator) for shape in shapes)
        with self.placement.swapped_in(self.learner.mix(noise, 1 - fraction)):
            yield
