"""Activation offloading: measuring what a forward pass leaves on the device for its backward pass."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from scenarios.kinds import Offload, Run

from ..api.results import Finding
from ..fixtures.folders import new_folder
from ..fixtures.runs import make_job, train
from ..launch.distributed import NO_COMPILE_CACHE, Launcher
from ..private.torch import allocation_changes, is_parameter_or_view
from ..subjects import load_subject
from ..subjects.declarations import declaration_of


@dataclass
class SavedTensors:
    """Holds only weak references to the original storages, so one is alive only if the subject keeps it."""

    pending: dict[StorageWeakRef, int] = field(default_factory=dict)
    saved_bytes: int = 0
    left_bytes: int = 0
    copied_weights: int = 0

    def around(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> tuple[Any, Any]:
        def recording_pack(tensor: Tensor) -> tuple[Any, StorageWeakRef | None]:
            storage = StorageWeakRef(tensor.untyped_storage())
            if is_parameter_or_view(tensor):
                return pack(tensor), storage
            self.pending[storage] = tensor.untyped_storage().nbytes()
            return pack(tensor), None

        def recording_unpack(packed: tuple[Any, StorageWeakRef | None]) -> Tensor:
            self.saved_bytes += sum(self.pending.values())  # The backward pass has begun.
            self.left_bytes += sum(size for storage, size in self.pending.items() if not storage.expired())
            self.pending.clear()
            tensor = unpack(packed[0])
            self.copied_weights += packed[1] is not None and packed[1] != StorageWeakRef(tensor.untyped_storage())
            return tensor

        return recording_pack, recording_unpack

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Sees what the subject's hooks are given, and what is saved outside them."""
        build = saved_tensors_hooks.__init__

        def watched(hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
            build(hooks, *self.around(pack_hook, unpack_hook))

        with patch.object(saved_tensors_hooks, "__init__", watched), saved_tensors_hooks(Tensor.detach, lambda x: x):
            yield

    def finding(self, scenario: Offload) -> Finding:
        if self.copied_weights:
            return Finding("memory", None, None, f"Weights were offloaded, {self.copied_weights} times.")
        fraction = self.left_bytes / self.saved_bytes if self.saved_bytes else None
        text = f"{self.left_bytes:,} of the {self.saved_bytes:,} bytes that were saved stayed on the device."
        return Finding("memory", fraction, scenario.most_left, text)


@dataclass
class Copies:
    """Counts the saved tensors that come back from a subject's hooks in another storage."""

    count: int = 0

    @contextmanager
    def watching(self) -> Iterator[None]:
        build = saved_tensors_hooks.__init__

        def watched(hooks: Any, pack_hook: Any, unpack_hook: Any) -> None:
            def pack(tensor: Tensor) -> tuple[Any, StorageWeakRef]:
                return pack_hook(tensor), StorageWeakRef(tensor.untyped_storage())

            def unpack(packed: tuple[Any, StorageWeakRef]) -> Tensor:
                tensor = unpack_hook(packed[0])
                self.count += packed[1] != StorageWeakRef(tensor.untyped_storage())
                return tensor

            recomputes = type(hooks).__module__ == checkpoint.__module__  # Which is no offloading
            build(hooks, *((pack_hook, unpack_hook) if recomputes else (pack, unpack)))

        with patch.object(saved_tensors_hooks, "__init__", watched):
            yield


def compiled_memory(scenario: Offload, run: Run, launcher: Launcher) -> Finding:
    """A compiler decides for itself what is kept, so what counts is the memory that its work takes."""
    on_xla = launcher.subject.capabilities.on_xla
    measure = xla_working_bytes if on_xla else allocated_bytes
    with_it, without = (measure(run.but(activation_offloading=flag), launcher) for flag in (True, False))
    source = "By XLA's buffer assignment the largest graph" if on_xla else "By PyTorch's allocator a compiled step"
    text = f"{source} works in {with_it:,} bytes, and in {without:,} without offloading."
    return Finding("memory", with_it / without if without else None, scenario.most_left_on_xla, text)


def allocated_bytes(run: Run, launcher: Launcher) -> int:
    """The most that the second step holds beyond what it began with. The first one compiles."""
    job, _ = make_job(run.but(max_steps=2), inspecting=False)
    job.options = launcher.subject.declaration.given(job.options)
    profiler = profile(profile_memory=True)
    switches = iter((profiler.start, profiler.stop))
    job.after_step = lambda: next(switches)()
    train(launcher.subject.adapter, job)
    return max(accumulate(allocation_changes(profiler)), default=0)


def xla_working_bytes(run: Run, launcher: Launcher) -> int:
    """The most that a graph of the run needs beyond its inputs and outputs."""
    folder = new_folder()
    flags = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={folder} --xla_dump_hlo_as_text"
    launcher.on_ranks(train_only, run, extra={**NO_COMPILE_CACHE, "XLA_FLAGS": flags})
    return max(map(temporary_bytes, folder.glob("*buffer-assignment.txt")), default=0)


def temporary_bytes(buffer_assignment: Path) -> int:
    return sum(map(int, re.findall(r"size (\d+), [^\n]*preallocated-temp", buffer_assignment.read_text())))


def train_only(subject_name: str, run: Run) -> None:
    subject, job = load_subject(subject_name), make_job(run, inspecting=False)[0]
    job.options = declaration_of(subject).given(job.options)
    train(subject, job)
