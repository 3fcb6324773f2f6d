"""Attention with static shapes, plugged into the attention interface of transformers.

The model still decides which positions see which: its mask function (causal, sliding, chunked) is kept, and applied
to each token's position in its own sequence. A layout decides where the keys are.

Axes: B batch, h query heads, g key heads, Q queries, S keys, d head size.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from .packing import Row

IMPLEMENTATION = "grpo_static"


@dataclass
class LayerRule:
    """How one layer turns queries and keys into weights."""

    mask_function: Callable[..., Tensor]
    scaling: float
    softcap: float | None
    sinks_h: Tensor | None

    def sees(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        first = query_positions.new_zeros([1] * query_positions.ndim)
        return self.mask_function(first, first, query_positions, key_positions)

    def scores(self, products: Tensor, visible: Tensor) -> Tensor:
        scores = products.float() * self.scaling
        if self.softcap:
            scores = (scores / self.softcap).tanh() * self.softcap
        return torch.where(visible, scores, torch.finfo(torch.float32).min)

    def weights(self, scores_BghQS: Tensor) -> Tensor:
        if self.sinks_h is None:
            return scores_BghQS.softmax(-1)
        sinks = self.sinks_h.float().view(1, *scores_BghQS.shape[1:3], 1, 1).expand(*scores_BghQS.shape[:-1], 1)
        return torch.cat([scores_BghQS, sinks], -1).softmax(-1)[..., :-1]

    def attend(self, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor, visible_BQS: Tensor) -> Tensor:
        batch, heads, queries, _ = query_BhQd.shape
        query_BghQd = query_BhQd.unflatten(1, (key_BgSd.shape[1], -1))
        products = shared_matmul(query_BghQd, key_BgSd.mT)
        weights = self.weights(self.scores(products, visible_BQS[:, None, None]))
        return shared_matmul(weights.to(value_BgSd.dtype), value_BgSd).reshape(batch, heads, queries, -1)


def shared_matmul(left_BghQx: Tensor, right_Bgxy: Tensor) -> Tensor:
    """Multiply without repeating a key head for each query head that shares it."""
    return (left_BghQx.flatten(2, 3) @ right_Bgxy).unflatten(2, left_BghQx.shape[2:4])


class Layout(Protocol):
    def attend(self, rule: LayerRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor: ...


@dataclass
class PackedLayout:
    """Each block of queries attends to itself and to its history, so the cost is linear in the length of the row."""

    row: Row

    def attend(self, rule: LayerRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor:
        row = self.row
        blocks, history = row.history_KH.shape

        def in_blocks(values: Tensor) -> Tensor:
            return values.unflatten(0, (blocks, -1))

        def with_history(values: Tensor) -> Tensor:
            if not history:
                return in_blocks(values)
            return torch.cat([in_blocks(values.index_select(0, row.history_KH.flatten())), in_blocks(values)], 1)

        segments_KQ = in_blocks(row.segments_N)
        segments_KS = torch.cat([row.history_segments_KH, segments_KQ], 1) if history else segments_KQ
        related_KQS = (segments_KS[:, None] == segments_KQ[..., None]) | (
            segments_KS[:, None] == in_blocks(row.parents_N)[..., None]
        )
        visible_KQS = related_KQS & rule.sees(
            in_blocks(row.positions_N)[..., None], with_history(row.positions_N)[:, None]
        )
        query = in_blocks(query_BhQd[0].transpose(0, 1)).transpose(1, 2)
        key, value = (with_history(states[0].transpose(0, 1)).transpose(1, 2) for states in (key_BgSd, value_BgSd))
        return rule.attend(query, key, value, visible_KQS).transpose(0, 1).flatten(1, 2)[None]


@dataclass
class KeptMask:
    """Takes the place of the mask tensor. A model that does sums on its mask fails on this, and is not packed."""

    mask_function: Callable[..., Tensor]


def keep_mask_function(*, mask_function: Callable[..., Tensor], **_: Any) -> KeptMask:
    return KeptMask(mask_function)


def static_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: KeptMask,
    *,
    static_layout: Layout,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    rule = LayerRule(attention_mask.mask_function, scaling or query.shape[-1] ** -0.5, softcap, s_aux)
    # Under autocast, rotary embeddings leave the keys in fp32, which would double the cache.
    output = static_layout.attend(rule, query.to(value.dtype), key.to(value.dtype), value)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, static_attention)
AttentionMaskInterface.register(IMPLEMENTATION, keep_mask_function)


@contextmanager
def attention_set_to(implementation: str, config: Any) -> Iterator[None]:
    """Only for the length of a call, so that the model stays an ordinary one for callbacks and for saving."""
    before = config._attn_implementation
    config._attn_implementation = implementation
    try:
        yield
    finally:
        config._attn_implementation = before
