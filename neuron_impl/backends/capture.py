"""Decoding as a CUDA graph. A token takes thousands of small kernels, and a replay launches them all in one call."""

from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from ..torch_private import TorchDispatchMode, is_conversion, tree_leaves
from .base import T, repeated

# Records the kernels that a function launches, without running them. Gives what launches them again.
Capture = Callable[[Callable[[], None]], Callable[[], None]]

NEEDS_THE_HOST = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def cuda_graph(work: Callable[[], None]) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):  # NCCL's watchdog calls CUDA from its thread.
        work()
    return graph.replay


CAPTURES: dict[str, Capture] = {"cuda": cuda_graph}


class HostAccess(TorchDispatchMode):
    """Finds what a graph cannot hold. A capture that met it would fail, and could leave the device unusable."""

    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        tensors = [each for each in tree_leaves((args, result)) if isinstance(each, Tensor)]
        if func is torch.ops.aten.index.Tensor:  # Its tag is for masks.
            self.found |= any(each.dtype == torch.bool for each in tensors[1:-1])
        else:
            self.found |= not NEEDS_THE_HOST.isdisjoint(func.tags)
        is_copy = is_conversion(func) or func is torch.ops.aten.copy_.default
        self.found |= len({each.device for each in tensors if each.ndim or is_copy}) > 1
        self.found |= func is torch.ops.aten.lift_fresh.default  # torch.tensor(...), which has been copied already
        self.found |= func.namespace != "aten"  # A collective, or a kernel that may do anything
        return result


def replayed(step: Callable[[T], T], carry: T, capture: Capture, is_static: bool) -> Iterator[T]:
    """As `repeated`, but each result overwrites the one before.

    The graph holds the addresses of the weights and of the KV cache, so it is captured anew for each wave.
    """
    watch = HostAccess()
    with nullcontext() if is_static else watch:
        carry = step(carry)  # It also has the libraries choose their kernels, which they cannot do in a capture.
    yield carry
    if watch.found:
        yield from repeated(step, carry)

    def in_place() -> None:
        for old, new in zip(tree_leaves(carry), tree_leaves(step(carry)), strict=True):
            if new.data_ptr() != old.data_ptr():
                old.copy_(new)

    replay = capture(in_place)
    while True:
        replay()
        yield carry
