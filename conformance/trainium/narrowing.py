"""Neuron computes 64-bit types in 32 bits. This makes XLA's CPU device do the same.

torch-xla has a switch for it, XLA_USE_32BIT_LONG, but with that a long cannot be converted to a float.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

NARROW = {torch.int64: torch.int32, torch.float64: torch.float32}
# Those that can make a value which needs more bits than their inputs have
ARITHMETIC = {
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "pow",
    "rpow",
    "lshift",
    "sum",
    "cumsum",
    "prod",
    "matmul",
    "exp",
    "log",
}


class ThirtyTwoBits(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **(kwargs or {}))
        if not isinstance(result, torch.Tensor) or result.device.type != "xla" or result.dtype not in NARROW:
            return result
        if name == "to" and not args[0].is_xla:  # On the host, so that an upload stays one
            return args[0].to(NARROW[result.dtype]).to(result.dtype).to(result.device)
        is_arithmetic = name.removeprefix("__").removesuffix("__") in ARITHMETIC
        return result.to(NARROW[result.dtype]).to(result.dtype) if is_arithmetic else result
