"""Padding and masked statistics with static shapes.

`nanmean`, `nansum` and `values[mask]` leave an XLA device or take their shape from the data. These do neither.
Masked-out values may be anything, NaN included. A statistic of no values is 0.
"""

import torch
from torch import Tensor


def pad_to(tensor: Tensor, size: int, dim: int = -1, value: float = 0) -> Tensor:
    """Pad the end of one axis."""
    missing = size - tensor.shape[dim]
    if missing < 0:
        raise ValueError(f"Cannot pad an axis of {tensor.shape[dim]} to {size}.")
    later_axes = tensor.ndim - 1 - dim % tensor.ndim
    return torch.nn.functional.pad(tensor, (0, 0) * later_axes + (0, missing), value=value)


def masked_sum(values: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    return torch.where(mask, values, 0).sum(dim)


def masked_mean(values: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    return masked_sum(values, mask, dim) / mask.sum(dim).clamp(min=1)


def masked_std(values: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    """With n - 1 below the line, and 0 for fewer than two values."""
    centred = values - masked_mean(values, mask, dim).unsqueeze(dim)
    return (masked_sum(centred * centred, mask, dim) / (mask.sum(dim) - 1).clamp(min=1)).sqrt()


def masked_max(values: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    return torch.where(mask.any(dim), torch.where(mask, values, torch.finfo(values.dtype).min).amax(dim), 0)


def masked_min(values: Tensor, mask: Tensor, dim: int = -1) -> Tensor:
    return 0 - masked_max(-values, mask, dim)
