"""A router's `topk` without a sort, which XLA would make of it and which Trainium's compiler may reject."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

MOST_ROUNDS = 16


class StaticTopK(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (top_k if func in (torch.topk, Tensor.topk) else func)(*args, **(kwargs or {}))


def top_k(input: Tensor, k: int, dim: int = -1, largest: bool = True, **options: Any) -> Any:
    """On XLA, by taking the largest `k` times."""
    if input.device.type != "xla" or k > MOST_ROUNDS or not largest or dim not in (-1, input.ndim - 1):
        return torch.topk(input, k, dim, largest, **options)
    places, left = torch.arange(input.shape[-1], device=input.device), input.detach().float()
    values, indices = [], []
    for _ in range(k):
        is_largest = left == left.amax(-1, keepdim=True)
        indices.append(torch.where(is_largest, places, len(places)).amin(-1, keepdim=True))
        values.append(torch.where(places == indices[-1], input, 0).sum(-1, keepdim=True))
        left = torch.where(places == indices[-1], torch.finfo(left.dtype).min, left)
    return torch.return_types.topk((torch.cat(values, -1), torch.cat(indices, -1)))
