"""Decoding as a CUDA graph. A token takes thousands of small kernels, and a replay launches them all in one call."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from grpo_runtime.devices import reads_on_the_host

from ..torch_private import TorchDispatchMode, is_conversion, tree_leaves
from .base import T, repeated

# Records the kernels that a function launches, without running them. Gives what launches them again.
Capture = Callable[[Callable[[], None]], Callable[[], None]]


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
        self.found |= reads_on_the_host(func, args)
        is_copy = is_conversion(func) or func is torch.ops.aten.copy_.default
        self.found |= len({each.device for each in tensors if each.ndim or is_copy}) > 1
        self.found |= func is torch.ops.aten.lift_fresh.default  # torch.tensor(...), which has been copied already
        self.found |= func.name() == "aten::_grouped_mm"  # It reads its offsets, but for bf16 on the newest GPUs.
        self.found |= func.namespace != "aten"  # A collective, or a kernel that may do anything
        return result


@contextmanager
def syncs_refused(device: torch.device) -> Iterator[None]:
    """A kernel may wait for the device inside C++, where no dispatch mode sees it."""
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            with warnings.catch_warnings(action="ignore"):  # That it is a prototype
                torch.cuda.set_sync_debug_mode("error")
        yield


def replayed(step: Callable[[T], T], carry: T, capture: Capture, is_static: bool) -> Iterator[T]:
    """As `repeated`, but each result overwrites the one before.

    The graph holds the addresses of the weights and of the KV cache, so it is captured anew for each wave.
    """
    yield (carry := step(carry))  # It compiles, and the libraries choose their kernels, which they cannot in a capture.
    watch = HostAccess()
    try:
        with nullcontext() if is_static else watch, syncs_refused(tree_leaves(carry)[0].device):
            carry = step(carry)
    except RuntimeError:  # Any other error comes again in the next step.
        yield from repeated(step, carry)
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
