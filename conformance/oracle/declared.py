"""Calling the functions that a subject declares, and refusing a result that it cannot be held to."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..api.job import Unsupported

if TYPE_CHECKING:
    from reference.advantages import TokenGroups

# How far rounding moves a tiny model's log-prob or entropy
ROUNDING = {"fp32": 1e-5, "bf16": 2e-2}


def checked(name: str, result: object, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(result, Tensor) or result.shape != shape:
        found = f"one of shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise ValueError(f"The subject's `{name}` must return a tensor of shape {list(shape)}, not {found}.")
    return result


def call_selection(function: Callable[..., Any], options: object, groups: TokenGroups) -> Tensor:
    kept_PG = checked("selection", function(copy_of(groups), options), groups.kept_PG.shape)
    if kept_PG.dtype != torch.bool:
        raise ValueError(f"The subject's `selection` must return a tensor of torch.bool, not of {kept_PG.dtype}.")
    return kept_PG


def call_token_advantages(
    function: Callable[..., Any], options: object, advantages_PG: Tensor, groups: TokenGroups
) -> Tensor:
    result = function(copy_of(groups), advantages_PG.clone(), options)
    advantages_PGT = checked("token_advantages", result, groups.mask_PGT.shape)
    if not advantages_PGT.is_floating_point():
        raise ValueError(f"The subject's `token_advantages` must return floats, not {advantages_PGT.dtype}.")
    advantages_PGT = torch.where(groups.mask_PGT & groups.kept_PG[..., None], advantages_PGT, 0)
    if not advantages_PGT.isfinite().all():
        raise ValueError(
            "The subject's `token_advantages` is not finite for a token that counts. "
            "NaN marks a missing reward, and a completion may have no tokens that count."
        )
    return advantages_PGT


def copy_of(groups: TokenGroups) -> TokenGroups:
    """A function may work in place."""
    return replace(deepcopy(groups), old_entropy_PGT=lambda: groups.old_entropy_PGT().clone())


def refuse_near_ties(
    name: str, call: Callable[[TokenGroups], Tensor], groups: TokenGroups, result: Tensor, bf16: bool
) -> None:
    """Where a function has no jump, the mean of its results for two opposite nudges is its result."""
    precision = "bf16" if bf16 else "fp32"
    size = ROUNDING[precision]
    up, down = (call(nudged(groups, sign * size)).double() for sign in (1, -1))
    limit = 0 if result.dtype == torch.bool else size**0.5 * max(result.abs().max().item(), 1)
    if (up + down - 2 * result.double()).abs().max() > limit:
        raise Unsupported(
            f"A value lies so near a tie or a threshold of the declared `{name}` "
            f"that rounding in {precision} could put it on either side."
        )


def nudged(groups: TokenGroups, size: float) -> TokenGroups:
    """Unevenly, so that near ties change their order. Equal values stay equal, as they do under rounding."""

    def nudge(values: Tensor) -> Tensor:
        return values + size * (1e6 * values.double()).sin().to(values)

    old_PGT, ref_PGT = nudge(groups.old_log_probs_PGT), nudge(groups.ref_log_probs_PGT)
    return replace(
        groups,
        kl_PG=torch.where(groups.mask_PGT, old_PGT - ref_PGT, 0).sum(dim=-1),
        old_log_probs_PGT=old_PGT,
        ref_log_probs_PGT=ref_PGT,
        old_entropy_PGT=lambda: nudge(groups.old_entropy_PGT()),
    )
