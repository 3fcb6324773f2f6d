"""Masked grouped-query attention with explicit fp32 scores, soft-capping and attention sinks.

Axes: B batch, h query heads, g key heads, Q queries, S keys, d head size.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import reduce
from typing import Any

import torch
from torch import Tensor


@dataclass
class AttentionRule:
    """How one layer turns queries and keys into attention weights."""

    mask_function: Callable[..., Tensor]
    scaling: float
    softcap: float | None
    sinks_h: Tensor | None

    @property
    def is_plain(self) -> bool:
        return not self.softcap and self.sinks_h is None

    def is_visible(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        first = query_positions.new_zeros([1] * query_positions.ndim)
        return self.mask_function(first, first, query_positions, key_positions)

    def scores(self, products: Tensor, visible: Tensor) -> Tensor:
        scores = products * self.scaling
        if self.softcap:
            scores = (scores / self.softcap).tanh() * self.softcap
        return torch.where(visible, scores, torch.finfo(torch.float32).min)

    def mix(self, scores: list[Tensor], weigh: Callable[..., Tensor], dtype: torch.dtype) -> Tensor:
        """A softmax over several ranges of keys. `weigh` takes the weights of each, and sums the values."""
        sinks = [] if self.sinks_h is None else [self.sinks_h.float().view(1, *scores[0].shape[1:3], 1, 1)]
        parts = [*scores, *(sink.expand(*scores[0].shape[:-1], 1) for sink in sinks)]
        if scores[0].device.type != "xla":
            if len(parts) == 1:
                return weigh(parts[0].softmax(-1).to(dtype))
            weights = torch.cat(parts, -1).softmax(-1).to(dtype).split([part.shape[-1] for part in parts], -1)
            return weigh(*weights[: len(scores)])
        # XLA has no kernel for it, and would take each exp twice. So the far smaller output is divided.
        row_max = reduce(torch.maximum, (part.detach().amax(-1, keepdim=True) for part in parts))
        exps = [(part - row_max).exp() for part in parts]
        total = reduce(torch.add, (part.sum(-1, keepdim=True) for part in exps))
        return (weigh(*(part.to(dtype) for part in exps[: len(scores)])) / total).to(dtype)

    def attend(self, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor, visible_BQS: Tensor) -> Tensor:
        products = in_fp32(shared_matmul, query_BhQd.unflatten(1, (key_BgSd.shape[1], -1)), key_BgSd.mT)
        scores = self.scores(products, visible_BQS[:, None, None])
        return self.mix([scores], lambda weights: shared_matmul(weights, value_BgSd), value_BgSd.dtype).flatten(1, 2)


def in_fp32(product: Callable[[Tensor, Tensor], Tensor], query: Tensor, key: Tensor) -> Tensor:
    """As in a fused kernel. A product in the hundreds, which Qwen2 has, would be off by whole units in bf16."""
    with without_autocast(query.device):
        return product(query.float(), key.float())


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def shared_matmul(left_BghQx: Tensor, right_Bgxy: Tensor) -> Tensor:
    """Multiply without repeating a key head for each query head that shares it."""
    return (left_BghQx.flatten(2, 3) @ right_Bgxy).unflatten(2, left_BghQx.shape[2:4])
