"""Matrix products in TF32, on a CPU: fp32 whose inputs keep 10 bits after the point."""

from typing import Any

import torch
from torch import Tensor

from ..private.torch import TorchDispatchMode

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.bmm, aten.addmm, aten.baddbmm)  # Their last two arguments are the factors.
DROPPED_BITS = 13


class Tf32(TorchDispatchMode):
    """cuBLAS rounds to the nearest, and Triton cuts the bits off."""

    def __init__(self, truncates: bool = False) -> None:
        super().__init__()
        self.half = 0 if truncates else 1 << DROPPED_BITS - 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in PRODUCTS and args[-1].dtype == torch.float32:
            args = (*args[:-2], *map(self.rounded, args[-2:]))
        return func(*args, **(kwargs or {}))

    def rounded(self, values: Tensor) -> Tensor:
        return ((values.view(torch.int32) + self.half) & -(1 << DROPPED_BITS)).view(torch.float32)
