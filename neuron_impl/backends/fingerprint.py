"""The Python state of a model, which a traced graph has built in."""

from collections.abc import Hashable
from typing import Any

import torch
from transformers import PretrainedConfig

NOT_STATE = ("training", "_parameters", "_buffers", "_modules")


def fingerprint(model: torch.nn.Module) -> Hashable:
    """Changes when an adapter is switched, merged or rescaled, a module, hook or weight added, or a config edited."""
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
    if isinstance(value, PretrainedConfig):  # Its numbers alone, since saving rewrites the rest
        numbers = {key: item for key, item in vars(value).items() if isinstance(item, int | float)}
        return plain(numbers | {"use_cache": False})
    return None
