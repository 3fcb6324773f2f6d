"""PyTorch's private API for a device that is written in Python. It is experimental, and needs torch 2.13 or later."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

C: Any = torch._C
CPU_KEYS = C.DispatchKeySet(C.DispatchKey.CPU)


def register_device(name: str, module: ModuleType) -> None:
    registration: Any = torch.utils.backend_registration
    registration._setup_privateuseone_for_python_backend(name, module)


def operators_with_cpu_kernels() -> list[Any]:
    """Those of ATen that a device has to implement. The others are composed of them."""
    names = (name.partition("::") for name in C._dispatch_get_registrations_for_dispatch_key("CPU"))
    return [operator_named(name) for space, _, name in names if space == "aten"]


def operator_named(name: str, space: Any = torch.ops.aten) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(space, packet), overload or "default")


def base_name(operator: Any) -> str:
    """Such as `aten::sort`, for every overload."""
    return operator._schema.name


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = enumerate(operator._schema.arguments)
    return [(index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write]


def with_cpu_kernel(operator: Any) -> Callable[..., Any]:
    """For an operator that only changes a tensor's shape or storage, which is the same on any device."""
    return lambda *args, **kwargs: operator.redispatch(CPU_KEYS, *args, **kwargs)


def storage_at(address: int, device: torch.device, size: int) -> UntypedStorage:
    """It does not own the memory."""
    return C._construct_storage_from_data_pointer(address, device, size)


def swap_memory(one: UntypedStorage, other: UntypedStorage) -> None:
    one._swap_data_ptr_(other)  # type: ignore[attr-defined]


def tensor_without_memory(dtype: torch.dtype) -> Tensor:
    return C._acc.create_empty_tensor((0,), dtype)


def without_autocast() -> AbstractContextManager[None]:
    return C._DisableAutocast()


def register_compiler(name: str, compiler: Callable[..., Any]) -> None:
    torch._dynamo.register_backend(compiler, name)


def device_module_hooks() -> dict[str, Callable[..., Any]]:
    return {"_is_in_bad_fork": lambda: False}
