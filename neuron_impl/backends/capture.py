"""Decoding as a CUDA graph. A token takes thousands of small kernels, and a replay launches them all in one call."""

import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from grpo_runtime.devices import reads_on_the_host

from ..torch_private import TorchDispatchMode, is_conversion, tree_leaves
from .base import T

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


@torch.no_grad()
def overwrite(kept: Any, given: Any) -> None:
    for old, new in zip(tree_leaves(kept), tree_leaves(given), strict=True):
        if new is not old and new.data_ptr() != old.data_ptr():
            old.copy_(new)


@dataclass
class Captured:
    replay: Callable[[], None]
    carry: Any
    fixed: Any


@dataclass
class Replayer:
    """Holds one graph, which has the addresses of its inputs built in. Other inputs are copied to those."""

    capture: Capture
    is_static: bool  # Whether every step is known to stay on the device
    model: Any = None  # All else that is built into a graph
    stays_on_device: dict[Hashable, bool] = field(default_factory=dict)
    warm: Hashable = None  # The step and the shapes that have last run
    captured: Captured | None = None

    def follow(self, model: Any) -> None:
        if model != self.model:
            self.model, self.stays_on_device, self.warm, self.captured = model, {}, None, None

    def drop_if_over(self, most_bytes: int) -> None:
        held = tree_leaves((self.captured.carry, self.captured.fixed)) if self.captured else []
        if sum(tensor.nbytes for tensor in held) > most_bytes:
            self.captured = None

    def __call__(self, step: Callable[[T, Any], T], carry: T, fixed: Any) -> Iterator[T]:
        """As `repeated`, but each result overwrites the one before."""
        kind = step, tuple((each.shape, each.dtype) for each in tree_leaves((carry, fixed)))
        if kind != self.warm:  # It compiles, and the libraries choose their kernels, which they cannot in a capture.
            self.captured = None
            carry, self.warm = step(carry, fixed), kind
            yield carry
        if not self.is_static and step not in self.stays_on_device:
            yield (carry := self.watched(step, carry, fixed))
        while not self.stays_on_device.get(step, True):
            yield (carry := step(carry, fixed))
        if self.captured:
            overwrite((self.captured.carry, self.captured.fixed), (carry, fixed))
        else:
            self.captured = Captured(self.capture(lambda: overwrite(carry, step(carry, fixed))), carry, fixed)
        replay, carry = self.captured.replay, self.captured.carry
        while True:
            replay()
            yield carry

    def watched(self, step: Callable[[T, Any], T], carry: T, fixed: Any) -> T:
        self.stays_on_device[step] = False
        try:
            with HostAccess() as watch, syncs_refused(tree_leaves(carry)[0].device):
                carry = step(carry, fixed)
        except RuntimeError:  # Any other error comes again.
            return step(carry, fixed)
        self.stays_on_device[step] = not watch.found
        return carry
