"""ZeRO-1 (arXiv:1910.02054): each replica keeps the optimizer's state for a slice of every weight, and updates that."""

from typing import Any

import torch
from torch import Tensor

from ..ops import pad_to
from ..parallel.layout import Placement
from .optimizer import StaticOptimizer


class Zero1Optimizer(StaticOptimizer):
    def __init__(self, placement: Placement, config: Any) -> None:
        self.ranks = placement.ranks
        # As a tensor, so that every rank compiles the same graph and can take it from one cache
        self.rank_1 = placement.backend.upload(torch.tensor([self.ranks.rank]))
        self.join_program = placement.backend.program(self.joined)
        super().__init__(placement, config)

    def slice_of(self, whole: Tensor, rank_1: Tensor) -> Tensor:
        count = self.ranks.count
        return pad_to(whole.flatten(), -(-whole.numel() // count) * count).view(count, -1).index_select(0, rank_1)[0]

    def own_part(self, piece: Tensor) -> Tensor:
        return self.slice_of(piece, self.rank_1)

    def zero_moments(self) -> list[Tensor]:
        return [self.backend.zeros([-(-weight.numel() // self.ranks.count)]) for weight in self.weights]

    def from_host(self, wholes: list[Tensor]) -> list[Tensor]:
        return self.backend.upload([self.slice_of(whole, torch.tensor([self.ranks.rank])) for whole in wholes])

    def to_host(self, moments: list[Tensor]) -> list[Tensor]:
        stacks = (self.backend.download(self.placement.collectives.stacked([each])[0]) for each in moments)
        return [unsliced(*pair) for pair in zip(stacks, self.weights, strict=True) if self.ranks.is_rank_zero]

    def store(self, values: list[Tensor]) -> None:
        self.placement.store(self.join_program(self.placement.collectives.stacked(values)))

    def joined(self, stacks: list[Tensor]) -> list[Tensor]:
        return [unsliced(stack, weight) * 1 for stack, weight in zip(stacks, self.weights, strict=True)]


def unsliced(stack: Tensor, weight: Tensor) -> Tensor:
    return stack.flatten()[: weight.numel()].view(weight.shape)
