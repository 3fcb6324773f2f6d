"""Matrix products with few rows, as in a decoding step, on a CPU."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..backends.tracer import TracedTensor

MAX_ROWS = 128
MIN_SIDE = 128  # Smaller matrices, such as an adapter's, stay in the processor's cache either way.


def for_few_rows(hardware: str, rows: int) -> AbstractContextManager[Any]:
    return WeightsFirst() if hardware == "CPU" and rows <= MAX_ROWS else nullcontext()


class WeightsFirst(TorchFunctionMode):
    """Computes x W' as (W x')'. The library then streams through W, where it would first copy all of it.

    That is up to three times as fast under XLA, and twice in eager PyTorch.
    """

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and not kwargs and are_plain(args) and min(args[1].shape) >= MIN_SIDE:
            return weights_first(*args)
        return func(*args, **(kwargs or {}))


def are_plain(args: tuple[Any, ...]) -> bool:
    return all(type(each) in (Tensor, torch.nn.Parameter, TracedTensor) for each in args[:2])


def weights_first(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    outputs = times_transposed(inputs.reshape(-1, inputs.shape[-1]), weight).view(*inputs.shape[:-1], -1)
    return outputs if bias is None else outputs + bias.to(outputs.dtype)


def times_transposed(few_xMK: Tensor, many_xNK: Tensor) -> Tensor:
    """`few @ many.mT`, without the large matrix being transposed."""
    product = many_xNK @ few_xMK.mT
    # The clamp changes no finite value. Without it, XLA would fold the transpose back into the product.
    return product.clamp(min=torch.finfo(product.dtype).min).mT.contiguous()
