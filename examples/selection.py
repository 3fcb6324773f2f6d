"""A variant that selects its samples: it trains on the shortest of each group, as GFPO does (arXiv:2508.09726).

The others are left out of the baseline and of the loss's normaliser, which is the default of both conventions.

grpo-check examples/selection.py:Shortest
"""

from typing import Any

import torch
from torch import Tensor

from reference import GRPOTrainer
from reference.advantages import TokenGroups


def shortest(groups: TokenGroups, options: Any) -> Tensor:
    """What the oracle is given: drop the longest quarter of a group, and of two of one length the later."""
    kept = []
    for group in groups.tokens_PGT.tolist():
        keys = [(sum(token >= 0 for token in tokens), index) for index, tokens in enumerate(group)]
        longest = sorted(keys, reverse=True)[: len(group) // 4]
        kept.append([key not in longest for key in keys])
    return torch.tensor(kept)


class Shortest(GRPOTrainer):
    conformance = {"selection": shortest}

    def selection(self, groups: TokenGroups) -> Tensor:
        # Not `lengths_PG`, by which a completion that is masked for being cut off would be the shortest.
        lengths_PG, size = (groups.tokens_PGT >= 0).sum(dim=-1), self.args.num_generations
        return lengths_PG.argsort(stable=True).argsort() < size - size // 4
