"""The static key-value cache: each prompt is stored once, and each completion has room for its longest length.

Axes: P prompts, G completions of each (B = P x G), W prompt positions, C completion positions, and those of attention.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.small_matmul import times_transposed
from ..model.attention import LayerRule, shared_matmul

PREFILL_BLOCK = 512


class LayerCache(NamedTuple):
    """A completions' cache has B and g as one axis, unless SPMD is to split them. Else XLA copies it for each token."""

    keys: Tensor
    values: Tensor


@dataclass
class PrefillLayout:
    """Right-padded prompts, a block of queries at a time. Keeps each layer's keys and values."""

    positions_PW: Tensor
    stored: list[LayerCache] = field(default_factory=list)

    def attend(self, rule: LayerRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor:
        self.stored.append(LayerCache(key_BgSd, value_BgSd))
        outputs = []
        for start in range(0, query_BhQd.shape[2], PREFILL_BLOCK):
            end = start + PREFILL_BLOCK
            visible = rule.sees(self.positions_PW[:, start:end, None], self.positions_PW[:, None, :end])
            outputs.append(
                rule.attend(query_BhQd[:, :, start:end], key_BgSd[:, :, :end], value_BgSd[:, :, :end], visible)
            )
        return torch.cat(outputs, 2)


@dataclass
class DecodeLayout:
    """One new token for each completion. Keeps each layer's cache with that token written in."""

    prompt_caches: list[LayerCache]
    own_caches: list[LayerCache]
    cached_P: Tensor  # How many tokens of each prompt are in its cache
    step_1: Tensor
    stored: list[LayerCache] = field(default_factory=list)

    def attend(self, rule: LayerRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor:
        prompt, own = self.prompt_caches[len(self.stored)], self.own_caches[len(self.stored)]
        # A step uses up its cache. XLA then writes in place by itself, and the others must be told.
        write = Tensor.index_copy if key_BgSd.device.type == "xla" else Tensor.index_copy_
        leading = own.keys.shape[:-2]

        def like_own(rows: Tensor) -> Tensor:
            return rows.reshape(*leading, -1, rows.shape[-1])

        own = LayerCache(
            write(own.keys, len(leading), self.step_1, like_own(key_BgSd)),
            write(own.values, len(leading), self.step_1, like_own(value_BgSd)),
        )
        self.stored.append(own)
        prompts, key_heads, width, _ = prompt.keys.shape

        def by_prompt(values_BghQx: Tensor) -> Tensor:
            """Make a group's completions the queries of their one prompt."""
            return values_BghQx[:, :, :, 0].unflatten(0, (prompts, -1)).permute(0, 2, 3, 1, 4)

        def by_completion(values_PghGx: Tensor) -> Tensor:
            return values_PghGx.permute(0, 3, 1, 2, 4).flatten(0, 1)[:, :, :, None]

        cached_P1 = self.cached_P[:, None]
        prompt_positions_1W = torch.arange(width, device=cached_P1.device)[None]
        own_positions_PC = cached_P1 + torch.arange(own.keys.shape[-2], device=cached_P1.device)
        position_P1 = cached_P1 + self.step_1
        in_prompt_PW = rule.sees(position_P1, prompt_positions_1W) & (prompt_positions_1W < cached_P1)
        in_own_PC = rule.sees(position_P1, own_positions_PC)

        query = query_BhQd.unflatten(1, (key_heads, -1))
        grouped_PghGd, rows_Bgh1 = by_prompt(query), query.shape[:-1]
        with_prompt = times_transposed(grouped_PghGd.flatten(2, 3), prompt.keys).unflatten(2, grouped_PghGd.shape[2:4])
        with_own = by_prompt(times_transposed(like_own(query), own.keys).view(*rows_Bgh1, -1))
        scores = [
            rule.scores(with_prompt, in_prompt_PW[:, None, None, None]),
            rule.scores(with_own, in_own_PC[:, None, None, None]),
        ]

        def weigh(on_prompt: Tensor, on_own: Tensor) -> Tensor:
            from_own = (like_own(by_completion(on_own)) @ own.values).view(*rows_Bgh1, -1)
            return shared_matmul(on_prompt, prompt.values) + by_prompt(from_own)

        return by_completion(rule.mix(scores, weigh, value_BgSd.dtype)).flatten(1, 2)
