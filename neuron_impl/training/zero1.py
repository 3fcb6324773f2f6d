"""ZeRO-1 (arXiv:1910.02054): each replica keeps the optimizer's state for a slice of every weight, and updates that."""

import torch
from torch import Tensor

from ..ops import pad_to
from ..options import NeuronOptions
from ..parallel.layout import Placement
from .optimizer import StaticOptimizer


class Zero1Optimizer(StaticOptimizer):
    def __init__(self, placement: Placement, config: NeuronOptions) -> None:
        self.ranks = placement.ranks
        # As a tensor, so that every rank compiles the same graph and can take it from one cache
        self.rank_1 = placement.backend.upload(torch.tensor([self.ranks.rank]))
        self.unslice_program = placement.backend.program(self.unslice_all)
        super().__init__(placement, config)

    def slice_of(self, full: Tensor, rank_1: Tensor) -> Tensor:
        count = self.ranks.world_size
        return pad_to(full.flatten(), -(-full.numel() // count) * count).view(count, -1).index_select(0, rank_1)[0]

    def local_slice(self, shard: Tensor) -> Tensor:
        return self.slice_of(shard, self.rank_1)

    def zero_moments(self) -> list[Tensor]:
        return [self.backend.zeros([-(-weight.numel() // self.ranks.world_size)]) for weight in self.weights]

    def from_host(self, full_tensors: list[Tensor]) -> list[Tensor]:
        return self.backend.upload([self.slice_of(full, torch.tensor([self.ranks.rank])) for full in full_tensors])

    def to_host(self, moments: list[Tensor]) -> list[Tensor]:
        stacks = (self.backend.download(self.placement.collectives.all_gather([each])[0]) for each in moments)
        return [unsliced(*pair) for pair in zip(stacks, self.weights, strict=True) if self.ranks.is_rank_zero]

    def store(self, values: list[Tensor]) -> None:
        self.placement.store(self.unslice_program(self.placement.collectives.all_gather(values)))

    def unslice_all(self, stacks: list[Tensor]) -> list[Tensor]:
        return [unsliced(stack, weight) * 1 for stack, weight in zip(stacks, self.weights, strict=True)]


def unsliced(stack: Tensor, weight: Tensor) -> Tensor:
    return stack.flatten()[: weight.numel()].view(weight.shape)
