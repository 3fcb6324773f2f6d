"""Activation offloading: in eager PyTorch, activations wait in the host's memory for the backward pass."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..torch_private import TorchDispatchMode, is_conversion, view_base, write_count

SMALLEST_BYTES = 1024  # A copy of less costs more than it frees.
HAVE_PINNED_MEMORY = ("cuda", "xpu")


class HostCopy:
    """The bytes of one storage. Every saved view of it shares them, on the host and again when they return."""

    def __init__(self, tensor: Tensor) -> None:
        self.device = tensor.device
        on_device = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.is_pinned = self.device.type in HAVE_PINNED_MEMORY
        self.bytes = torch.empty(len(on_device), dtype=torch.uint8, pin_memory=self.is_pinned)
        # On the stream that computes, which orders each copy before the memory is used again. Also from a CPU.
        self.bytes.copy_(on_device, non_blocking=self.is_pinned)
        self.returned: Callable[[], torch.UntypedStorage | None] = lambda: None

    def storage(self) -> torch.UntypedStorage:
        storage = self.returned()
        if storage is None:
            storage = self.bytes.to(self.device, non_blocking=self.is_pinned, copy=True).untyped_storage()
            self.returned = weakref.ref(storage)
        return storage


@dataclass
class WeightCast:
    """A weight in another type, as autocast makes for each layer. It is made again, and not kept anywhere."""

    weight: Tensor
    dtype: torch.dtype

    @property
    def device(self) -> torch.device:
        return self.weight.device

    def storage(self) -> torch.UntypedStorage:
        return self.weight.detach().to(self.dtype).untyped_storage()


class CastRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.casts: dict[StorageWeakRef, WeightCast] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_cast = is_conversion(func) and type(args[0]) is torch.nn.Parameter
        if (
            is_cast
            and (result.device, result.stride()) == (args[0].device, args[0].stride())
            and result.dtype != args[0].dtype
        ):
            self.casts[StorageWeakRef(result.untyped_storage())] = WeightCast(args[0], result.dtype)
        return result


@dataclass
class SavedView:
    copy: HostCopy | WeightCast
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    def restored(self) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=self.copy.device)
        return empty.set_(self.copy.storage(), self.offset, self.shape, self.stride)


@contextmanager
def offloading(model: torch.nn.Module, autocast: bool = False) -> Iterator[None]:
    """What is saved for a backward pass inside this is copied to the host, but for the tensors of `model`."""
    resident = {
        StorageWeakRef(each.untyped_storage()) for each in (*model.parameters(), *model.buffers()) if is_plain(each)
    }
    # An address is used again once its storage is freed, but a weak reference is not. A write raises the version.
    copies: weakref.WeakValueDictionary[tuple[StorageWeakRef, int], HostCopy] = weakref.WeakValueDictionary()

    recorder = CastRecorder()

    def pack(tensor: Tensor) -> Tensor | SavedView:
        # FSDP's gathered weights are parameters that the model does not list until they are gathered.
        is_weight = isinstance(tensor, torch.nn.Parameter) or isinstance(view_base(tensor), torch.nn.Parameter)
        if is_weight or not is_plain(tensor) or tensor.untyped_storage().nbytes() < SMALLEST_BYTES:
            return tensor.detach()
        key = StorageWeakRef(tensor.untyped_storage()), write_count(tensor)
        if key[0] in resident:
            return tensor.detach()
        copy = recorder.casts.get(key[0]) or copies.get(key) or copies.setdefault(key, HostCopy(tensor))
        return SavedView(copy, tensor.dtype, int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride())

    def unpack(saved: Tensor | SavedView) -> Tensor:
        return saved if isinstance(saved, Tensor) else saved.restored()

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack), recorder if autocast else nullcontext():
        yield


def is_plain(tensor: Tensor) -> bool:
    """Whether its storage and its strides are all that there is to it."""
    is_dense = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_dense and not (tensor.is_conj() or tensor.is_neg() or tensor.is_nested or tensor.is_quantized)
