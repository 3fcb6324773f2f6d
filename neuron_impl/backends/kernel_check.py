"""Checking what a compiler has made of a graph against PyTorch's own kernels, on the inputs that a run gives it."""

import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..upcast import ROUNDING_MARGIN, Upcast

TOLERANCE = 1e-3
FILLER_STD = 0.02
SPACING = 8  # Calls 1, 8, 64 and so on are checked. The first may be of an empty row, or have no advantage.

Run = Callable[..., Sequence[Any]]


@dataclass
class CheckedGraph:
    """Runs as `compiled` for as long as that gives what `plain` does, and then as `plain`."""

    compiled: Run
    plain: Run
    written: Collection[int]  # The places of the inputs that it changes, such as a KV cache
    calls: int = 0
    next_check: int = 1

    def __call__(self, *tensors: Tensor) -> Sequence[Any]:
        self.calls += 1
        if self.calls == self.next_check:
            self.next_check *= SPACING
            if gap := self.gap_beyond_rounding(tensors):
                self.compiled, self.next_check = self.plain, 0
                earlier = " Its earlier results may be wrong." if self.calls > 1 else ""
                warnings.warn(
                    f"A graph that inductor has compiled is off by {gap:.1%} from PyTorch's own kernels, "
                    f"so it runs on those from now on.{earlier}",
                    stacklevel=1,
                )
        return self.compiled(*tensors)

    def gap_beyond_rounding(self, tensors: Sequence[Tensor]) -> float:
        """Or 0."""
        expected = self.results(self.plain, self.trial_inputs(tensors))
        gaps = list(map(relative_gap, self.results(self.compiled, self.trial_inputs(tensors)), expected))
        rounding = [0.0] * len(gaps)
        if max(gaps, default=0) > TOLERANCE:
            inputs, upcast = self.trial_inputs(tensors), Upcast(torch.float64)
            with suppress(RuntimeError), upcast:  # Some operators have no fp64 form.
                rounding = list(map(relative_gap, self.results(self.plain, list(map(upcast.widen, inputs))), expected))
        pairs = zip(gaps, rounding, strict=True)
        return max((gap for gap, least in pairs if gap > max(TOLERANCE, ROUNDING_MARGIN * least)), default=0)

    def trial_inputs(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """With copies of what is written. A weight of zeros becomes random, as LoRA's B = 0 would hide its product."""
        written = {tensors[place].untyped_storage().data_ptr() for place in self.written}
        kept = {id(each): each for each in tensors if each.untyped_storage().data_ptr() not in written}
        generator = torch.Generator().manual_seed(0)

        def filled(tensor: Tensor) -> Tensor:
            is_zero = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point() and not tensor.any()
            return torch.empty_like(tensor).normal_(0, FILLER_STD, generator=generator) if is_zero else tensor

        return list(map(filled, deepcopy(list(tensors), kept)))  # It keeps strides, and which copies share memory.

    def results(self, run: Run, inputs: list[Tensor]) -> list[Tensor]:
        return [*run(*inputs), *(inputs[place] for place in self.written)]


def relative_gap(found: Tensor, expected: Tensor) -> float:
    """Integers are not judged, since rounding may change a sampled token."""
    if not expected.is_floating_point():
        return 0
    is_judged = expected.float().abs() < torch.finfo(torch.float32).max ** 0.25  # Not what stands for minus infinity
    gap, size = (torch.where(is_judged, each.float(), 0).norm() for each in (found - expected, expected))
    return (gap / size.clamp(min=torch.finfo().tiny)).nan_to_num(nan=torch.inf).item()
