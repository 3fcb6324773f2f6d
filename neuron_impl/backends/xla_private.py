"""Every private call into torch-xla that this package makes. They are why torch-xla is pinned.

Compiling and replaying a graph makes the same calls as torch-xla's Dynamo bridge.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch_xla import _XLAC
from torch_xla._internal import pjrt
from torch_xla.distributed.spmd import ShardingType

# Devices and their buffers


def initialize_multiprocess(local_rank: int, local_world_size: int) -> None:
    pjrt.initialize_multiprocess(local_rank, local_world_size)


def wait_for_devices() -> None:
    _XLAC._xla_wait_device_ops([])


def to_host(tensors: list[Tensor]) -> list[Tensor]:
    """In one read."""
    return _XLAC._xla_get_cpu_tensors(tensors)


def are_pending(tensors: list[Tensor]) -> list[bool]:
    """Whether each is still a lazy computation, and not yet a buffer."""
    return _XLAC._check_tensor_need_materialization(tensors)


def execute(tensors: list[Tensor], wait: bool) -> None:
    """Compute these lazy tensors and no others, in one graph."""
    _XLAC._xla_sync_multi(tensors, devices=[], wait=wait, sync_xla_data=True)


def buffer_handles(tensors: list[Tensor]) -> list[int]:
    return _XLAC._get_tensors_handle(tensors)


# Graphs, each given by its outputs


def compile_graph(outputs: list[Tensor]) -> bytes:
    """Gives the hash to replay it by. Nothing is run."""
    graph_hash = _XLAC._get_graph_hash(outputs)
    _XLAC._xla_warm_up_cache(outputs, [])
    return graph_hash


def graph_inputs(outputs: list[Tensor]) -> list[Tensor]:
    """In the order in which `replay_graph` takes them."""
    return _XLAC._get_tensors_xla_device_data_node(outputs)[1]


def replay_graph(graph_hash: bytes, inputs: list[Tensor]) -> list[Tensor]:
    return _XLAC._run_cached_graph(graph_hash, inputs)


def hlo_of(outputs: list[Tensor]) -> tuple[str, bytes]:
    """As text, and as a protocol buffer."""
    return _XLAC._get_xla_tensors_hlo(outputs), _XLAC._get_xla_tensors_hlo_proto(outputs)


@contextmanager
def donating(tensors: list[Tensor]) -> Iterator[None]:
    """Buffer donation: the outputs of a graph compiled here may overwrite `tensors`, so a KV cache is not copied."""
    before = _XLAC._xla_get_enable_alias_with_buffer_donor_config()
    _XLAC._xla_set_enable_alias_with_buffer_donor_config(True)
    for tensor in tensors:
        _XLAC._set_buffer_donation(tensor, True)
    try:
        yield
    finally:
        _XLAC._xla_set_enable_alias_with_buffer_donor_config(before)


# Collectives


def all_reduce(tensor: Tensor, groups: list[list[int]]) -> Tensor:
    """xla_model's leaves it out where it sees one device, as it does when graphs are only traced."""
    return _XLAC._xla_all_reduce("sum", tensor, 1.0, groups, False)


@contextmanager
def fresh_collective_order() -> Iterator[None]:
    """Collectives are ordered by a chain of tokens, which must not lead from one graph into another."""
    device = _XLAC._xla_get_default_device()
    _XLAC._set_all_reduce_token(device, None)
    try:
        yield
    finally:
        _XLAC._set_all_reduce_token(device, None)


# SPMD


def sharding_spec(tensor: Tensor) -> str:
    return _XLAC._get_xla_sharding_spec(tensor)


def mark_replicated(tensor: Tensor) -> None:
    _XLAC._xla_mark_sharding(tensor, _XLAC.OpSharding([], [], [], int(ShardingType.REPLICATED)))


def local_shards(tensor: Tensor) -> list[tuple[Tensor, Any]]:
    """Each shard, with the slices of the full tensor that it holds, or `...` for a replica."""
    (shards,), (indices,) = _XLAC._get_local_shards([tensor]), _XLAC._get_local_shard_replica_and_indices([tensor])
    return [(shard, index) for (shard, _), (_, index) in zip(shards, indices, strict=True)]
