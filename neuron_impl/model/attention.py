"""Attention with static shapes, plugged into the attention interface of transformers.

The model still decides which positions see which: its mask function (causal, sliding, chunked) is kept, and applied
to each token's position in its own sequence. A layout decides where the keys are.

Axes: B batch, h query heads, g key heads, Q queries, S keys, d head size.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import itemgetter
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ..packing.pack import Row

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

    def mix(self, scores: list[Tensor], weigh: Callable[..., Tensor], dtype: torch.dtype) -> Tensor:
        """A softmax over several stretches of keys. `weigh` takes the weights of each, and sums the values."""
        sinks = [] if self.sinks_h is None else [self.sinks_h.float().view(1, *scores[0].shape[1:3], 1, 1)]
        parts = [*scores, *(sink.expand(*scores[0].shape[:-1], 1) for sink in sinks)]
        if scores[0].device.type != "xla":
            if len(parts) == 1:
                return weigh(parts[0].softmax(-1).to(dtype))
            weights = torch.cat(parts, -1).softmax(-1).to(dtype).split([part.shape[-1] for part in parts], -1)
            return weigh(*weights[: len(scores)])
        # XLA has no kernel for it, and would take each exp twice. So the far smaller output is divided.
        most = reduce(torch.maximum, (part.detach().amax(-1, keepdim=True) for part in parts))
        odds = [(part - most).exp() for part in parts]
        total = reduce(torch.add, (part.sum(-1, keepdim=True) for part in odds))
        return (weigh(*(part.to(dtype) for part in odds[: len(scores)])) / total).to(dtype)

    def attend(self, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor, visible_BQS: Tensor) -> Tensor:
        products = shared_matmul(query_BhQd.unflatten(1, (key_BgSd.shape[1], -1)), key_BgSd.mT)
        scores = self.scores(products, visible_BQS[:, None, None])
        return self.mix([scores], lambda weights: shared_matmul(weights, value_BgSd), value_BgSd.dtype).flatten(1, 2)


def shared_matmul(left_BghQx: Tensor, right_Bgxy: Tensor) -> Tensor:
    """Multiply without repeating a key head for each query head that shares it."""
    return (left_BghQx.flatten(2, 3) @ right_Bgxy).unflatten(2, left_BghQx.shape[2:4])


class Layout(Protocol):
    def attend(self, rule: LayerRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor: ...


@dataclass
class PackedLayout:
    """Each block of queries attends to itself and to its history, so the cost is linear in the length of the row.

    A short row has no histories, and each block attends to the row as far as its own end.
    """

    row: Row

    def attend(self, rule: LayerRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor:
        row = self.row
        blocks, history = row.history_KH.shape
        if not history:
            return self.attend_to_all_before(rule, query_BhQd, key_BgSd, value_BgSd)

        def in_blocks(values: Tensor) -> Tensor:
            return values.unflatten(0, (blocks, -1))

        def with_history(values: Tensor) -> Tensor:
            return torch.cat([in_blocks(values.index_select(0, row.history_KH.flatten())), in_blocks(values)], 1)

        segments_KS = torch.cat([row.history_segments_KH, in_blocks(row.segments_N)], 1)
        visible_KQS = self.visible(rule, in_blocks, segments_KS, with_history(row.positions_N))
        query = in_blocks(query_BhQd[0].transpose(0, 1)).transpose(1, 2)
        key, value = (with_history(states[0].transpose(0, 1)).transpose(1, 2) for states in (key_BgSd, value_BgSd))
        return rule.attend(query, key, value, visible_KQS).transpose(0, 1).flatten(1, 2)[None]

    def attend_to_all_before(self, rule: LayerRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor:
        row, outputs = self.row, []
        block = len(row.ids_N) // len(row.history_KH)
        for index, query in enumerate(query_BhQd.split(block, 2)):
            end = (index + 1) * block
            own = itemgetter((None, slice(end - block, end)))
            visible_1QS = self.visible(rule, own, row.segments_N[None, :end], row.positions_N[None, :end])
            outputs.append(rule.attend(query, key_BgSd[:, :, :end], value_BgSd[:, :, :end], visible_1QS))
        return torch.cat(outputs, 2)

    def visible(
        self, rule: LayerRule, of_queries: Callable[[Tensor], Tensor], segments_KS: Tensor, positions_KS: Tensor
    ) -> Tensor:
        row, segments_K1S = self.row, segments_KS[:, None]
        own_KQ1, parent_KQ1, position_KQ1 = (
            of_queries(values_N)[..., None] for values_N in (row.segments_N, row.parents_N, row.positions_N)
        )
        related_KQS = (segments_K1S == own_KQ1) | (segments_K1S == parent_KQ1)
        return related_KQS & rule.sees(position_KQ1, positions_KS[:, None])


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
