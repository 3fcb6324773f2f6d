"""Attention with static shapes, plugged into the attention interface of transformers.

The model still decides which positions see which: its mask function (causal, sliding, chunked) is kept, and applied
to each token's position in its sequence. A layout decides where the keys are.

The axes are those of `kernels.attention`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ..kernels.attention import AttentionRule, without_autocast
from ..types import PackedRow

IMPLEMENTATION = "grpo_static"


class Layout(Protocol):
    def attend(self, rule: AttentionRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor: ...


@dataclass
class PackedLayout:
    """Each block of queries attends to itself and to its history, so the cost is linear in the length of the row.

    A short row has no histories, and each block attends to the row as far as the block goes.
    """

    row: PackedRow

    def attend(self, rule: AttentionRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor:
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

    def attend_to_all_before(
        self, rule: AttentionRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor
    ) -> Tensor:
        row, outputs = self.row, []
        block = len(row.ids_N) // len(row.history_KH)
        for index, query in enumerate(query_BhQd.split(block, 2)):
            end = (index + 1) * block
            of_block = itemgetter((None, slice(end - block, end)))
            visible_1QS = self.visible(rule, of_block, row.segments_N[None, :end], row.positions_N[None, :end])
            outputs.append(rule.attend(query, key_BgSd[:, :, :end], value_BgSd[:, :, :end], visible_1QS))
        return torch.cat(outputs, 2)

    def visible(
        self, rule: AttentionRule, of_queries: Callable[[Tensor], Tensor], segments_KS: Tensor, positions_KS: Tensor
    ) -> Tensor:
        row, segments_K1S = self.row, segments_KS[:, None]
        segment_KQ1, parent_KQ1, position_KQ1 = (
            of_queries(values_N)[..., None] for values_N in (row.segments_N, row.parents_N, row.positions_N)
        )
        related_KQS = (segments_K1S == segment_KQ1) | (segments_K1S == parent_KQ1)
        return related_KQS & rule.is_visible(position_KQ1, positions_KS[:, None])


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
    rule = AttentionRule(attention_mask.mask_function, scaling or query.shape[-1] ** -0.5, softcap, s_aux)
    # Under autocast, rotary embeddings leave the keys in fp32, which would double the cache.
    output = static_layout.attend(rule, query.to(value.dtype), key.to(value.dtype), value)
    return output.transpose(1, 2).contiguous(), None


def attention_in_fp32(
    eager: Callable[..., Any],
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """For a model that is not packed: its own eager attention would round the scores to bf16."""
    with without_autocast(query.device):
        output, weights = eager(module, query.float(), key.float(), value.float(), *args, **kwargs)
    return output.to(value.dtype), weights


AttentionInterface.register(IMPLEMENTATION, static_attention)
AttentionMaskInterface.register(IMPLEMENTATION, keep_mask_function)
