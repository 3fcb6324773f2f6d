"""Drawing a token on the device, with no sort and no random state.

Trainium's compiler may reject a sort, and `topk` becomes one. So the cut-offs of top-k and top-p are found by
bisection, and the token by inverting the distribution at uniform numbers that the host supplies.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..ops import pad_to

# Below e^-88 a token's odds against the likeliest are 0 in fp32. 32 halvings narrow that range to 2e-8.
LOWEST_LOG_ODDS = -88.0
HALVINGS = 32


@dataclass(frozen=True)
class Filters:
    """These are built into the graph. A filter that is off is left out of the graph."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def of(cls, config: Any) -> "Filters":
        return cls(config.top_k or 0, config.top_p, config.min_p or 0)


def token_odds(logits_BV: Tensor, temperature: Tensor, filters: Filters) -> Tensor:
    """Unnormalised probabilities after temperature, top-k, top-p and min-p. Tokens that tie at a cut-off stay."""
    log_odds_BV = (logits_BV - logits_BV.amax(-1, keepdim=True)) / temperature
    odds_BV = log_odds_BV.exp()
    if filters.top_k:
        kept_BV = fewest_likeliest(log_odds_BV, lambda kept: kept.float().sum(-1, keepdim=True) >= filters.top_k)
        odds_BV = odds_BV * kept_BV
    if filters.top_p < 1:
        mass_B1 = filters.top_p * odds_BV.sum(-1, keepdim=True)
        kept_BV = fewest_likeliest(log_odds_BV, lambda kept: (odds_BV * kept).sum(-1, keepdim=True) >= mass_B1)
        odds_BV = odds_BV * kept_BV
    if filters.min_p:
        odds_BV = odds_BV * (odds_BV >= filters.min_p)
    return odds_BV


def kept_log_mass(logits_BV: Tensor, temperature: Tensor, filters: Filters) -> Tensor:
    """The log of the probability that the filters keep, in vLLM's order, which has min-p first."""
    log_odds_BV = (logits_BV - logits_BV.amax(-1, keepdim=True)) / temperature
    odds_BV = log_odds_BV.exp()
    likely_BV = torch.where(odds_BV >= filters.min_p, log_odds_BV, -math.inf)
    kept_BV = token_odds(likely_BV, torch.ones_like(temperature), replace(filters, min_p=0.0))
    return kept_BV.sum(-1).log() - odds_BV.sum(-1).log()


def fewest_likeliest(log_odds_BV: Tensor, enough: Callable[[Tensor], Tensor]) -> Tensor:
    """The tokens at or above the highest cut-off that leaves `enough` of them."""
    low_B1 = torch.full_like(log_odds_BV[:, :1], LOWEST_LOG_ODDS)
    high_B1 = torch.ones_like(low_B1)
    for _ in range(HALVINGS):
        middle_B1 = (low_B1 + high_B1) / 2
        holds_B1 = enough(log_odds_BV >= middle_B1)
        low_B1, high_B1 = torch.where(holds_B1, middle_B1, low_B1), torch.where(holds_B1, high_B1, middle_B1)
    return log_odds_BV >= low_B1


def side_of(values_BV: Tensor) -> int:
    """Of the smallest square that holds the vocabulary."""
    return math.isqrt(values_BV.shape[1] - 1) + 1


def draw(odds_BV: Tensor, uniforms_B2: Tensor) -> Tensor:
    """Pick a stretch of the vocabulary, then a token in it: one running sum in fp32 would lose the rare tokens."""
    side = side_of(odds_BV)
    odds_Bss = pad_to(odds_BV, side * side).unflatten(1, (side, side))
    stretch_B = invert(odds_Bss.sum(-1), uniforms_B2[:, :1])
    in_stretch_Bs1 = (torch.arange(side, device=odds_BV.device) == stretch_B[:, None])[..., None]
    return stretch_B * side + invert(torch.where(in_stretch_Bs1, odds_Bss, 0).sum(1), uniforms_B2[:, 1:])


def invert(odds_Bs: Tensor, uniforms_B1: Tensor) -> Tensor:
    """The last index with any odds that starts at or below the mark, so rounding never picks one with none."""
    starts_Bs = pad_to(odds_Bs.cumsum(-1), odds_Bs.shape[1] + 1).roll(1, -1)[:, :-1]
    reached_Bs = (starts_Bs <= uniforms_B1 * odds_Bs.sum(-1, keepdim=True)) & (odds_Bs > 0)
    return torch.where(reached_Bs, torch.arange(odds_Bs.shape[1], device=odds_Bs.device), 0).amax(-1)
