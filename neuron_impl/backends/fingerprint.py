"""The Python state of a model, which a traced graph has built in."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum
from types import MethodType
from typing import Any

import torch
from transformers import PretrainedConfig

from ..torch_private import MODULE_STORES

NOT_STATE = ("training", *MODULE_STORES)


@dataclass(frozen=True)
class Identity:
    address: int
    held: Any = field(compare=False)  # Or a new object could get the address of one that was freed.


def fingerprint(model: torch.nn.Module) -> Hashable:
    """Changes with an adapter's state or scale, a module, function or hook, a weight's shape, or a config's number."""
    modules: tuple[Any, ...] = tuple(
        (name, type(module), *((key, plain(value)) for key, value in vars(module).items() if key not in NOT_STATE))
        for name, module in model.named_modules()
    )
    tensors = (*model.named_parameters(), *model.named_buffers())
    return modules, tuple((name, tensor.shape, tensor.dtype) for name, tensor in tensors)


def plain(value: Any) -> Hashable:
    if isinstance(value, bool | int | float | str | Enum | torch.dtype):
        return value
    if isinstance(value, dict):
        return tuple((key, plain(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    if isinstance(value, set | frozenset):
        return frozenset(map(plain, value))
    if isinstance(value, PretrainedConfig):  # Its numbers alone, since saving rewrites the rest
        numbers = {key: item for key, item in vars(value).items() if isinstance(item, int | float)}
        return plain(numbers | {"use_cache": False})
    if isinstance(value, MethodType):  # Each look-up makes a new one.
        return plain(value.__func__), Identity(id(value.__self__), value.__self__)
    # Not a tensor, since a module that keeps its last output would then be traced again at every step
    return Identity(id(value), value) if callable(value) else None
