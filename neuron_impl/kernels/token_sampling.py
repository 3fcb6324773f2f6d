"""Sampling a token on the device, with no random state.

Trainium's compiler may reject a sort, and `topk` becomes one. So there the cut-offs of top-k and top-p are found by
bisection. The token is found by inverse-CDF sampling at uniform numbers that the host supplies.
Probabilities and log-probs here are unnormalised: the likeliest token has 1 and 0.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import pad_to
from ..types import SamplingFilters

# Below e^-88 such a probability is 0 in fp32. 32 halvings narrow that range to 2e-8.
LOWEST_LOG_PROB = -88.0
BISECTION_STEPS = 32
RULED_OUT = -1e30  # A logit. On trn1 a transpose can turn an infinity into NaN.


class CutOffs(NamedTuple):
    """Each gives a mask of the tokens that stay."""

    top_k: Callable[[Tensor, int], Tensor]  # From the log-probs
    top_p: Callable[[Tensor, Tensor, Tensor], Tensor]  # From those, the probabilities, and the mass to keep


def bisected_top_k(log_probs_BV: Tensor, count: int) -> Tensor:
    return top_tokens(log_probs_BV, lambda kept: kept.float().sum(-1, keepdim=True) >= count)


def bisected_top_p(log_probs_BV: Tensor, probs_BV: Tensor, mass_B1: Tensor) -> Tensor:
    return top_tokens(log_probs_BV, lambda kept: (probs_BV * kept).sum(-1, keepdim=True) >= mass_B1)


BISECTION = CutOffs(bisected_top_k, bisected_top_p)


def filtered_probs(
    logits_BV: Tensor, temperature: Tensor, filters: SamplingFilters, cut_offs: CutOffs = BISECTION
) -> Tensor:
    """Unnormalised probabilities after temperature, top-k, top-p and min-p. Tokens that tie at a cut-off stay."""
    log_probs_BV = (logits_BV - logits_BV.amax(-1, keepdim=True)) / temperature
    probs_BV = log_probs_BV.exp()
    if filters.top_k:
        probs_BV = probs_BV * cut_offs.top_k(log_probs_BV, filters.top_k)
    if filters.top_p < 1:
        probs_BV = probs_BV * cut_offs.top_p(log_probs_BV, probs_BV, filters.top_p * probs_BV.sum(-1, keepdim=True))
    if filters.min_p:
        probs_BV = probs_BV * (probs_BV >= filters.min_p)
    return probs_BV


def penalized(logits_BV: Tensor, seen_BV: Tensor, penalty: Tensor) -> Tensor:
    """The repetition penalty of arXiv:1909.05858, as transformers and vLLM apply it: before the temperature."""
    is_seen_BV = pad_to(seen_BV[:, : logits_BV.shape[1]], logits_BV.shape[1]) > 0
    return torch.where(is_seen_BV, torch.where(logits_BV > 0, logits_BV / penalty, logits_BV * penalty), logits_BV)


def kept_log_mass(logits_BV: Tensor, temperature: Tensor, filters: SamplingFilters, cut_offs: CutOffs) -> Tensor:
    """The log of the probability that the filters keep, in vLLM's order, which has min-p first."""
    log_probs_BV = (logits_BV - logits_BV.amax(-1, keepdim=True)) / temperature
    probs_BV = log_probs_BV.exp()
    likely_BV = torch.where(probs_BV >= filters.min_p, log_probs_BV, RULED_OUT)
    kept_BV = filtered_probs(likely_BV, torch.ones_like(temperature), replace(filters, min_p=0.0), cut_offs)
    return kept_BV.sum(-1).log() - probs_BV.sum(-1).log()


def top_tokens(log_probs_BV: Tensor, enough: Callable[[Tensor], Tensor]) -> Tensor:
    """The tokens at or above the highest cut-off that leaves `enough` of them."""
    low_B1 = torch.full_like(log_probs_BV[:, :1], LOWEST_LOG_PROB)
    high_B1 = torch.ones_like(low_B1)
    for _ in range(BISECTION_STEPS):
        middle_B1 = (low_B1 + high_B1) / 2
        holds_B1 = enough(log_probs_BV >= middle_B1)
        low_B1, high_B1 = torch.where(holds_B1, middle_B1, low_B1), torch.where(holds_B1, high_B1, middle_B1)
    return log_probs_BV >= low_B1


def square_side(values_BV: Tensor) -> int:
    """Of the smallest square that holds the vocabulary."""
    return math.isqrt(values_BV.shape[1] - 1) + 1


def sample_tokens(probs_BV: Tensor, uniforms_B2: Tensor) -> Tensor:
    """Pick a block of the vocabulary, then a token in it: one running sum in fp32 would lose the rare tokens."""
    side = square_side(probs_BV)
    probs_Bss = pad_to(probs_BV, side * side).unflatten(1, (side, side))
    block_B = inverse_cdf(probs_Bss.sum(-1), uniforms_B2[:, :1])
    in_block_Bs1 = (torch.arange(side, device=probs_BV.device) == block_B[:, None])[..., None]
    return block_B * side + inverse_cdf(torch.where(in_block_Bs1, probs_Bss, 0).sum(1), uniforms_B2[:, 1:])


def inverse_cdf(probs_Bs: Tensor, uniforms_B1: Tensor) -> Tensor:
    """The last index of non-zero probability that starts at or below the mark, so rounding never picks a zero."""
    starts_Bs = pad_to(probs_Bs.cumsum(-1), probs_Bs.shape[1] + 1).roll(1, -1)[:, :-1]
    reached_Bs = (starts_Bs <= uniforms_B1 * probs_Bs.sum(-1, keepdim=True)) & (probs_Bs > 0)
    return torch.where(reached_Bs, torch.arange(probs_Bs.shape[1], device=probs_Bs.device), 0).amax(-1)
