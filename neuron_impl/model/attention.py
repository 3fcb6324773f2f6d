"""Attention with static shapes, plugged into the attention interface of transformers.

The model still decides which positions see which: its mask function (causal, sliding, chunked) is kept, and applied
to each token's position in its sequence. A layout decides where the keys are.

The axes are those of `kernels.attention`.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import itemgetter
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface, AttentionMaskInterface

from ..kernels import kernels_for
from ..kernels.attention import AttentionRule, without_autocast
from ..packing.pack import SHARED
from ..types import PackedRow
from .recurrent import Mixer, Sequences

IMPLEMENTATION = "grpo_static"
LONGEST_ROW_KEPT = 2048  # In a longer one, each block's attention is recomputed in the backward pass.


def attend(
    rule: AttentionRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor, visible_BQS: Tensor
) -> Tensor:
    return kernels_for(query_BhQd.device).attend(rule, query_BhQd, key_BgSd, value_BgSd, visible_BQS)


class Layout(Protocol):
    def attend(self, rule: AttentionRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor: ...

    def mix(self, mixer: Mixer, hidden_BLD: Tensor) -> Tensor: ...


@dataclass
class PackedLayout:
    """Each block of queries attends to itself and to its history, so the cost is linear in the length of the row.

    In a short row, or in one of a few long sequences, each block attends to the row as far as the block goes.
    """

    row: PackedRow
    is_one_sequence: bool = False
    masks: dict[Hashable, Tensor] = field(default_factory=dict)  # For all layers

    @cached_property
    def sequences(self) -> Sequences:
        return Sequences.of(self.row)

    def mix(self, mixer: Mixer, hidden_1ND: Tensor) -> Tensor:
        return mixer(hidden_1ND, None, None)[0] if self.is_one_sequence else self.sequences.mix(mixer, hidden_1ND)

    def attend(self, rule: AttentionRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor:
        (blocks, history), tokens = self.row.history_KH.shape, len(self.row.ids_N)
        block, at_once = tokens // blocks, kernels_for(query_BhQd.device).queries_at_once(rule)
        part: Callable[..., Tensor]
        if not history or (at_once and tokens <= 2 * history + block):
            part, size = self.attend_to_all_before, at_once or block
        else:
            part, size = self.attend_to_history, max(at_once // block, 1) * block if at_once else tokens
        # The masks of all blocks would take memory that grows with the square of the length.
        if at_once and tokens > LONGEST_ROW_KEPT and torch.is_grad_enabled():
            part = partial(checkpoint, part, use_reentrant=False, preserve_rng_state=False)
        queries = enumerate(query_BhQd.split(size, 2) if size < tokens else [query_BhQd])
        outputs = [part(rule, index * size, query, key_BgSd, value_BgSd) for index, query in queries]
        return torch.cat(outputs, 2) if size < tokens else outputs[0]

    def attend_to_history(
        self, rule: AttentionRule, start: int, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor
    ) -> Tensor:
        row, end = self.row, start + query_BhQd.shape[2]
        block = len(row.ids_N) // len(row.history_KH)
        blocks = slice(start // block, end // block)

        def in_blocks(values: Tensor) -> Tensor:
            return values.unflatten(0, (-1, block))

        def of_queries(values_N: Tensor) -> Tensor:
            return in_blocks(values_N[start:end])

        def with_history(values_N: Tensor) -> Tensor:
            history = values_N.index_select(0, row.history_KH[blocks].flatten())
            return torch.cat([history.unflatten(0, (-1, row.history_KH.shape[1])), of_queries(values_N)], 1)

        segments_KS = torch.cat([row.history_segments_KH[blocks], of_queries(row.segments_N)], 1)
        visible_KQS = self.visible(rule, of_queries, segments_KS, with_history(row.positions_N))
        query = in_blocks(query_BhQd[0].transpose(0, 1)).transpose(1, 2)
        key, value = (with_history(states[0].transpose(0, 1)).transpose(1, 2) for states in (key_BgSd, value_BgSd))
        return attend(rule, query, key, value, visible_KQS).transpose(0, 1).flatten(1, 2)[None]

    def attend_to_all_before(
        self, rule: AttentionRule, start: int, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor
    ) -> Tensor:
        row, end = self.row, start + query_BhQd.shape[2]
        of_queries = itemgetter((None, slice(start, end)))
        if (visible_1QS := self.masks.get((rule.mask_function, start, end))) is None:
            visible_1QS = self.visible(rule, of_queries, row.segments_N[None, :end], row.positions_N[None, :end])
            if len(row.ids_N) <= LONGEST_ROW_KEPT:
                self.masks[rule.mask_function, start, end] = visible_1QS
        return attend(rule, query_BhQd, key_BgSd[:, :, :end], value_BgSd[:, :, :end], visible_1QS)

    def visible(
        self, rule: AttentionRule, of_queries: Callable[[Tensor], Tensor], segments_KS: Tensor, positions_KS: Tensor
    ) -> Tensor:
        row, segments_K1S = self.row, segments_KS[:, None]
        segment_KQ1, parent_KQ1, position_KQ1 = (
            of_queries(values_N)[..., None] for values_N in (row.segments_N, row.parents_N, row.positions_N)
        )
        related_KQS = (segments_K1S == segment_KQ1) | (segments_K1S == parent_KQ1) | (segments_K1S == SHARED)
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
