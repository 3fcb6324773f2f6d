"""The stand-in's process group `neuron`: gloo, on the same memory."""

import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, UntypedStorage
from torch.library import Library

from ..private.python_backend import operator_named
from .counts import COUNTS
from .kernels import mapped
from .memory import DEVICE, on_host, resize_storage

LIBRARY = Library("c10d", "IMPL")
COLLECTIVES = (
    *("allreduce_", "allreduce_coalesced_", "broadcast_", "scatter_", "gather_", "barrier"),
    *("allgather_", "_allgather_base_", "allgather_into_tensor_coalesced_"),
    *("reduce_scatter_", "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)


def register() -> None:
    dist.Backend.register_backend("neuron", dist.ProcessGroupGloo, devices=["neuron"])
    dist.Backend.default_device_backend_map["neuron"] = "neuron"
    with warnings.catch_warnings(action="ignore"):  # That these replace PyTorch's, which would hand gloo the device
        for name in COLLECTIVES:
            LIBRARY.impl(name, by_gloo(operator_named(name, torch.ops.c10d)), "PrivateUse1")
    resize = UntypedStorage.resize_
    storage_class: Any = UntypedStorage
    storage_class.resize_ = lambda self, size: (resize_storage if self.device == DEVICE else resize)(self, size)


def by_gloo(operator: Any) -> Any:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        originals: dict[Tensor, Tensor] = {}

        def lowered(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if value.device != DEVICE:
                raise RuntimeError(f"Expected all tensors of {operator} to be on one device, but got neuron and cpu.")
            originals[host := on_host(value)] = value
            return host

        COUNTS.operations += 1
        result = operator(*mapped(lowered, args), **kwargs)
        return mapped(lambda value: originals.get(value, value) if isinstance(value, Tensor) else value, result)

    return kernel
