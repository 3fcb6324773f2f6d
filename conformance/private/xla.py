"""torch-xla's private API. Importing this loads neither torch nor torch-xla."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

if TYPE_CHECKING:
    from torch import Tensor


def bindings() -> Any:
    from torch_xla import _XLAC

    return _XLAC


def wait_for_device() -> None:
    bindings()._xla_wait_device_ops([])


def local_shards(tensor: Tensor) -> list[tuple[tuple[slice, ...], Tensor]]:
    """Each SPMD shard on the host, with its index in the full tensor. Empty unless the tensor is sharded."""
    if tensor.device.type != "xla" or bindings()._get_xla_sharding_spec(tensor) in ("", "{replicated}"):
        return []
    wait_for_device()
    indices = bindings()._get_local_shard_replica_and_indices([tensor])[0]
    shards = bindings()._get_local_shards([tensor])[0]
    return [(tuple(index), shard) for (_, index), (shard, _) in zip(indices, shards, strict=True)]


def graph_inputs(outputs: list[Tensor]) -> list[Tensor]:
    """The buffers that these lazy tensors are computed from, in the order in which a replay takes them."""
    return bindings()._get_tensors_xla_device_data_node(outputs)[1]


def buffer_handles(tensors: list[Tensor]) -> list[int]:
    return bindings()._get_tensors_handle(tensors)


@contextmanager
def replays_watched(on_trace: Callable[..., None], on_replay: Callable[..., None]) -> Iterator[None]:
    """Each takes a graph's hash. The first also takes its outputs, and the second the inputs of a replay."""
    hash_of, replay = bindings()._get_graph_hash, bindings()._run_cached_graph

    def watched_hash(outputs: list[Tensor]) -> bytes:
        on_trace(graph := hash_of(outputs), outputs)
        return graph

    def watched_replay(graph: bytes, inputs: list[Tensor]) -> list[Tensor]:
        on_replay(graph, inputs)
        return replay(graph, inputs)

    with patch.multiple(bindings(), _get_graph_hash=watched_hash, _run_cached_graph=watched_replay):
        yield


def read_only_zeros() -> None:
    """For the rest of the process, every tensor that is read from the device comes back as zeros."""
    read = bindings()._xla_get_cpu_tensors
    bindings()._xla_get_cpu_tensors = lambda tensors: [each.new_zeros(each.shape) for each in read(tensors)]


def set_op_name_prefix(tensor: Tensor, prefix: str) -> None:
    bindings()._set_xla_custom_op_name_prefix(tensor, prefix, 1)


@contextmanager
def ir_debug() -> Iterator[None]:
    """Record the Python frame of each operation in its HLO metadata."""
    before = bindings()._get_ir_debug()
    bindings()._set_ir_debug(True)
    try:
        yield
    finally:
        bindings()._set_ir_debug(before)
