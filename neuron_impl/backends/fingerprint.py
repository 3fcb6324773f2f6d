"""The Python state of a model, which a traced graph has built in."""

from collections.abc import Hashable
from typing import Any

import torch

NOT_STATE = ("training", "_parameters", "_buffers", "_modules")


def fingerprint(model: torch.nn.Module) -> Hashable:
    """Changes when an adapter is switched, merged or rescaled, or a module, a hook or a weight is added."""
    modules: tuple[Any, ...] = tuple(
        (name, type(module), *((key, plain(value)) for key, value in vars(module).items() if key not in NOT_STATE))
        for name, module in model.named_modules()
    )
    tensors = (*model.named_parameters(), *model.named_buffers())
    return modules, tuple((name, tensor.shape, tensor.dtype) for name, tensor in tensors)


def plain(value: Any) -> Hashable:
    if isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, dict):
        return tuple((key, plain(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(plain, value))
    return None
