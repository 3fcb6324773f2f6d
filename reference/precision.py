"""Running a model in bf16, fp32 or fp64."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Float64(TorchFunctionMode):
    """Turns each request for fp32 into one for fp64.

    `model.double()` is not enough: transformers casts norms, rotary angles and softmax to fp32.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widen, args), **{name: widen(value) for name, value in (kwargs or {}).items()})


def precision_of(model: Any, bf16: bool) -> AbstractContextManager[Any]:
    if bf16:
        return torch.autocast(model.device.type, torch.bfloat16)
    return Float64() if model.dtype == torch.float64 else nullcontext()
