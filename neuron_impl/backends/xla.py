"""torch-xla. A program is traced and compiled once for each set of shapes, and then replayed.

Lazy tensors would trace the Python again at every call, which takes longer than decoding a token does.
"""

import ctypes
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch_xla
from torch import Tensor
from torch_xla import runtime
from torch_xla.debug import metrics

from ..topology import Topology
from ..torch_private import TreeSpec, as_if_compiling, tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from . import xla_private, xla_split  # noqa: F401
from .base import NotStaticError, Program, Repeat, repeated
from .cpu_flags import cpu_flags
from .traced import Signature, Tracing


class XlaBackend(Tracing):
    name = "xla"
    takes_any_shape = False

    def __init__(self, use_cpu: bool, topology: Topology, replay: bool = True) -> None:
        super().__init__()
        if use_cpu:
            os.environ.setdefault("PJRT_DEVICE", "CPU")
        self.is_spmd = topology.is_spmd
        self.hardware = runtime.device_type()
        with cpu_flags() if self.hardware == "CPU" else nullcontext():
            if self.is_spmd:
                start_spmd(topology.spmd_devices)
            elif topology.processes > 1 and self.hardware != "CPU":
                xla_private.initialize_multiprocess(int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
            self.device = torch_xla.device()
        if use_cpu and self.hardware != "CPU":
            raise ValueError(f"use_cpu=True, but torch-xla is on {self.hardware}. Set PJRT_DEVICE=CPU.")
        self.has_interconnect, self.device_name = self.hardware != "CPU", f"XLA's {self.hardware} device"
        # A collective that goes by the host ends a graph, so a program that has one cannot be replayed.
        self.is_one_graph = self.has_interconnect or not (topology.splits_weights and topology.processes > 1)
        self.replays = replay and self.is_one_graph

    def program(self, function: Program, donate: Sequence[int] = ()) -> Program:
        return ReplayedProgram(function, self, donate) if self.replays else partial(run_lazily, function)

    def probe_program(self, function: Program) -> Program:
        return self.program(function)

    def replaying(self, model: torch.nn.Module) -> AbstractContextManager[Repeat]:
        return nullcontext(repeated)

    def forget_graph(self) -> None:
        """None is captured."""

    def check_static(self, function: Callable[[], Any]) -> None:
        try:
            if self.is_one_graph:
                traced_outputs(function, ())
        except RuntimeError as error:  # An operator that XLA lacks may fail on the host too.
            raise NotStaticError(f"It does not run on XLA ({error}). Set backend='eager' to train it.") from error

    def upload(self, tree: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), tree)

    def download(self, tree: Any) -> Any:
        tensors, structure = tree_flatten(tree)
        copies = {tensor: full_tensor_on_host(tensor) for tensor in tensors if self.is_spmd and sharding_of(tensor)}
        replicated = [tensor for tensor in tensors if tensor not in copies]
        copies.update(zip(replicated, xla_private.to_host(replicated), strict=True))
        return tree_unflatten([copies[tensor].detach() for tensor in tensors], structure)

    def zeros(self, shape: Sequence[int]) -> Tensor:
        return self.upload(torch.zeros(shape))

    def free_bytes(self) -> None:
        """What a graph will need for itself is not known until it is compiled."""

    def wait(self) -> None:
        xla_private.wait_for_devices()


def run_lazily(function: Program, *args: Any) -> Any:
    """Plain lazy tensors: the Python runs at every call, and torch-xla finds the graph in its cache."""
    with as_if_compiling(), torch.autograd.set_multithreading_enabled(False):
        outputs = function(*args)
    torch_xla.sync()
    return outputs


def traced_outputs(function: Program, args: tuple[Any, ...]) -> Any:
    # Autograd has no thread for an XLA device that was opened after the process's first backward pass.
    with xla_private.fresh_collective_order(), tracing(), torch.autograd.set_multithreading_enabled(False):
        return function(*args)


def start_spmd(devices: int) -> None:
    if runtime.device_type() == "CPU":
        os.environ.setdefault("CPU_NUM_DEVICES", str(devices))
    if not runtime.is_spmd():
        runtime.use_spmd()
    found, total = runtime.addressable_runtime_device_count(), runtime.global_runtime_device_count()
    if not found == total == devices:
        raise ValueError(
            f"spmd_devices={devices}, but torch-xla has {found} on this host, of {total}. "
            "SPMD takes all the devices of one host. On a CPU, set CPU_NUM_DEVICES before torch-xla is first used."
        )


def sharding_of(tensor: Tensor) -> str:
    """Empty if it is replicated."""
    return xla_private.sharding_spec(tensor).removeprefix("{replicated}") if tensor.device.type == "xla" else ""


def full_tensor_on_host(tensor: Tensor) -> Tensor:
    """The shards are joined on the host, since torch-xla would compile an all-gather at every read."""
    materialize([tensor])
    xla_private.wait_for_devices()
    full = torch.empty(tensor.shape, dtype=tensor.dtype)
    for shard, index in xla_private.local_shards(tensor):
        region = full[index if index is ... else tuple(index)]
        region.copy_(shard[tuple(map(slice, region.shape))])  # The last shards may be padded.
    return full


@dataclass
class Graph:
    hash: bytes
    inputs: list[int | Tensor]  # Each is a position among the live tensors, or a constant.
    structure: TreeSpec


class ReplayedProgram:
    def __init__(self, function: Program, backend: XlaBackend, donate: Sequence[int]) -> None:
        self.function, self.backend, self.donate = function, backend, donate
        self.graphs: dict[Signature, Graph] = {}

    def __call__(self, *args: Any) -> Any:
        tensors = tree_leaves(args)
        is_given_weights = any(isinstance(tensor, torch.nn.Parameter) for tensor in tensors)
        live = tensors if is_given_weights else tensors + self.backend.weights
        materialize(live)
        key = self.backend.signature(
            self.function, tensors, tuple(map(sharding_of, live)) if self.backend.is_spmd else ()
        )
        if key not in self.graphs:
            self.backend.announce(key)
            self.graphs[key] = self.compile(args, live)
            release_freed_memory()
        graph = self.graphs[key]
        inputs = [live[source] if isinstance(source, int) else source for source in graph.inputs]
        return tree_unflatten(xla_private.replay_graph(graph.hash, inputs), graph.structure)

    def compile(self, args: tuple[Any, ...], live: list[Tensor]) -> Graph:
        # The output of a program that is still running has no buffer yet, and would be taken for a constant.
        xla_private.wait_for_devices()
        # torch-xla folds a 0-dimensional upload into the graph, so a weight of that shape has no buffer to swap.
        swappable = [position for position, tensor in enumerate(live) if tensor.ndim]
        handles = xla_private.buffer_handles([live[position] for position in swappable])
        position_of = dict(zip(handles, swappable, strict=True))
        if len(position_of) < len(swappable):
            raise RuntimeError("Two inputs of a program share one buffer, so a replay could not tell them apart.")

        outputs, structure = tree_flatten(traced_outputs(self.function, args))
        if not all(xla_private.are_pending(outputs)):
            raise RuntimeError("A program must compute each of its outputs, and cannot hand back an input.")
        for output in outputs if self.backend.is_spmd else ():
            if not xla_private.sharding_spec(output):  # Left to the compiler, it could differ between graphs.
                xla_private.mark_replicated(output)
        with xla_private.donating(tree_leaves([args[position] for position in self.donate])):
            graph_hash = xla_private.compile_graph(outputs)
        inputs = xla_private.graph_inputs(outputs)
        sources = zip(xla_private.buffer_handles(inputs), inputs, strict=True)
        return Graph(graph_hash, [position_of.get(handle, tensor) for handle, tensor in sources], structure)


def release_freed_memory() -> None:
    """The compiler frees hundreds of megabytes in small blocks, which glibc would keep."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def materialize(tensors: list[Tensor]) -> None:
    """Run what is pending on `tensors`. Nothing is, unless a callback has changed a weight or a gradient."""
    needs = xla_private.are_pending(tensors)
    pending = [tensor for tensor, needed in zip(tensors, needs, strict=True) if needed and tensor.ndim]
    if pending:
        xla_private.execute(pending, wait=True)


@contextmanager
def tracing() -> Iterator[None]:
    """A value read here would be frozen into the graph, and be silently wrong at every replay."""
    before = host_accesses()
    with as_if_compiling():
        yield
    found = [name for name, count in host_accesses().items() if count > before.get(name, 0)]
    if found:
        raise NotStaticError(
            f"Its computation leaves the XLA device ({', '.join(found)}), so it has no static graph. "
            "Set backend='eager' to train it."
        )


def host_accesses() -> dict[str, int]:
    counts = {name: metrics.counter_value(name) for name in metrics.counter_names() if name.startswith("aten::")}
    return counts | {"a read on the host": (metrics.metric_data("TransferFromDeviceTime") or [0])[0]}
