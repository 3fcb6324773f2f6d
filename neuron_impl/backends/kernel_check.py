"""Checking what a compiler has made of a graph against PyTorch's own kernels, on the first inputs that it is given."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor

from ..upcast import ROUNDING_MARGIN, Upcast

TOLERANCE = 1e-3
LARGEST_FILLER = 0.02

Run = Callable[..., Sequence[Any]]


def checked(compiled: Run, plain: Run) -> Run:
    """Runs as `compiled` if that gives what `plain` does, and else as `plain`."""
    chosen: list[Run] = []

    def run(*tensors: Tensor) -> Sequence[Any]:
        if not chosen:
            if gap := gap_beyond_rounding(compiled, plain, tensors):
                warnings.warn(
                    f"A graph that inductor has compiled is off by {gap:.1%} from PyTorch's own kernels, "
                    "so it runs on those instead. That is right, but slower.",
                    stacklevel=1,
                )
            chosen.append(plain if gap else compiled)
        return chosen[0](*tensors)

    return run


def gap_beyond_rounding(compiled: Run, plain: Run, tensors: Sequence[Tensor]) -> float:
    """Or 0."""
    expected = results_of(plain, trial_inputs(tensors))
    gaps = list(map(relative_gap, results_of(compiled, trial_inputs(tensors)), expected))
    rounding = [0.0] * len(gaps)
    if max(gaps, default=0) > TOLERANCE:
        inputs, upcast = trial_inputs(tensors), Upcast(torch.float64)
        with suppress(RuntimeError), upcast:  # Some operators have no fp64 form.
            rounding = list(map(relative_gap, results_of(plain, list(map(upcast.widen, inputs))), expected))
    pairs = zip(gaps, rounding, strict=True)
    return max((gap for gap, least in pairs if gap > max(TOLERANCE, ROUNDING_MARGIN * least)), default=0)


def trial_inputs(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies, since a graph may write to a KV cache. Zeros become random, as LoRA's B = 0 would hide its product."""
    generator = torch.Generator().manual_seed(0)
    weights = {id(each): each for each in tensors if isinstance(each, torch.nn.Parameter) and each.any()}
    copies = deepcopy(list(tensors), weights)  # It keeps strides, and which of them share memory.
    for each in copies:
        if each.is_floating_point() and not each.any():
            each.new_empty(0).set_(each.untyped_storage()).uniform_(0, LARGEST_FILLER, generator=generator)
    return copies


def results_of(run: Run, inputs: list[Tensor]) -> list[Tensor]:
    """With the inputs, as they are afterwards."""
    return [*run(*inputs), *inputs]


def relative_gap(found: Tensor, expected: Tensor) -> float:
    """Integers are not judged, since rounding may change a sampled token."""
    if found is expected or not expected.is_floating_point():
        return 0
    is_judged = expected.abs() < torch.finfo(torch.float32).max ** 0.25  # Not what stands for minus infinity
    gap, size = (torch.where(is_judged, each.float(), 0).norm() for each in (found - expected, expected))
    return (gap / size.clamp(min=torch.finfo().tiny)).nan_to_num(nan=torch.inf).item()
