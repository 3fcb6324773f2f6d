"""The stand-in's tensors. Each is a plain tensor on the device `neuron`, over memory that a CPU storage owns."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..private.python_backend import storage_at, swap_memory, tensor_without_memory, with_cpu_kernel

DEVICE = torch.device("neuron", 0)  # So import this only once the device has its name.
set_storage = with_cpu_kernel(torch.ops.aten.set_.source_Storage_storage_offset)


def device_storage(host: UntypedStorage) -> UntypedStorage:
    storage: Any = storage_at(host.data_ptr(), DEVICE, host.nbytes())
    storage.host = host
    return storage


def point_at(tensor: Tensor, host: Tensor) -> Tensor:
    return set_storage(tensor, device_storage(host.untyped_storage()), host.storage_offset(), host.shape, host.stride())


def on_device(host: Tensor) -> Tensor:
    """It shares the memory."""
    return point_at(tensor_without_memory(host.dtype), host)


def on_host(tensor: Tensor) -> Tensor:
    """It shares the memory."""
    storage: Any = tensor.untyped_storage()
    if tensor.numel() and not storage.nbytes():
        raise RuntimeError("A tensor on neuron is used after its storage was freed.")
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return empty.set_(storage.host, tensor.storage_offset(), tensor.shape, tensor.stride())


def resize_storage(storage: Any, size: int) -> UntypedStorage:
    """FSDP2 frees and refills the storage of a weight, whose views must follow."""
    kept, host = min(size, storage.nbytes()), UntypedStorage(size)
    host[:kept].copy_(storage.host[:kept])
    for memory in (UntypedStorage(0), host):  # Only an empty storage can take memory of another size.
        swap_memory(storage, device_storage(memory))
    storage.host = host
    return storage
