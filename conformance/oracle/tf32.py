"""Matrix products in TF32, on a CPU: fp32 whose inputs keep 10 bits after the point."""

from typing import Any

import torch
from torch import Tensor

from ..private.torch import TorchDispatchMode

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)  # Their last two arguments are the factors.
DROPPED_BITS = 13


class Tf32(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in PRODUCTS and args[-1].dtype == torch.float32:
            args = (*args[:-2], *map(rounded, args[-2:]))
        return func(*args, **(kwargs or {}))


def rounded(values: Tensor) -> Tensor:
    """To the nearest, as cuBLAS does."""
    return ((values.view(torch.int32) + (1 << DROPPED_BITS - 1)) & -(1 << DROPPED_BITS)).view(torch.float32)
