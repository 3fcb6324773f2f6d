"""torch-xla's private API. Importing this loads neither torch nor torch-xla."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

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
