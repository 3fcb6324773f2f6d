"""Running PyTorch code in a wider float type than it was written for, to tell rounding from a fault."""

from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from .torch_private import TorchDispatchMode, is_mutating, tree_map

ROUNDING_MARGIN = 10  # A gap is taken for rounding up to this many times that between two precisions.


class Upcast(TorchDispatchMode):
    """Computes in one float type, whatever the weights are stored in."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or is_mutating(func) or func.namespace == "bitsandbytes":
            return func(*args, **(kwargs or {}))
        args, kwargs = map_aggregate((args, kwargs or {}), self.widen)
        result = func(*args, **kwargs)
        return self.widen(result) if isinstance(result, Tensor) else tree_map(self.widen, result)

    def widen(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.to(self.dtype)
        return self.dtype if isinstance(value, torch.dtype) and value.is_floating_point else value
