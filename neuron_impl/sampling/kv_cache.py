"""The static KV cache, with prefix sharing: a prompt is stored once, and each completion has room for the longest.

Axes: P prompts, G completions of each (B = P x G), W prompt positions, C completion positions, and those of attention.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import kernels_for
from ..kernels.attention import AttentionRule, shared_matmul
from ..model.attention import attend

PREFILL_BLOCK = 512


class KVCache(NamedTuple):
    """A completions' cache has B and g as one axis, unless SPMD is to shard them."""

    keys: Tensor
    values: Tensor


@dataclass
class PrefillLayout:
    """Right-padded prompts, a block of queries at a time. Keeps each layer's keys and values."""

    positions_PW: Tensor
    stored: list[KVCache] = field(default_factory=list)

    def attend(self, rule: AttentionRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor:
        self.stored.append(KVCache(key_BgSd, value_BgSd))
        outputs = []
        for start in range(0, query_BhQd.shape[2], PREFILL_BLOCK):
            end = start + PREFILL_BLOCK
            visible = rule.is_visible(self.positions_PW[:, start:end, None], self.positions_PW[:, None, :end])
            outputs.append(
                attend(rule, query_BhQd[:, :, start:end], key_BgSd[:, :, :end], value_BgSd[:, :, :end], visible)
            )
        return torch.cat(outputs, 2)


@dataclass
class DecodeLayout:
    """One new token for each completion. Keeps each layer's cache with that token written in."""

    prompt_caches: list[KVCache]
    completion_caches: list[KVCache]
    cached_P: Tensor  # How many tokens of each prompt are in its cache
    step_1: Tensor
    stored: list[KVCache] = field(default_factory=list)

    def attend(self, rule: AttentionRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor:
        prompt, completion = self.prompt_caches[len(self.stored)], self.completion_caches[len(self.stored)]
        # A step donates its cache. XLA then writes in place by itself, and the others must be told.
        write = Tensor.index_copy if key_BgSd.device.type == "xla" else Tensor.index_copy_
        leading = completion.keys.shape[:-2]

        def like_cache(rows: Tensor) -> Tensor:
            return rows.reshape(*leading, -1, rows.shape[-1])

        completion = KVCache(
            write(completion.keys, len(leading), self.step_1, like_cache(key_BgSd)),
            write(completion.values, len(leading), self.step_1, like_cache(value_BgSd)),
        )
        self.stored.append(completion)
        prompts, key_heads, width, _ = prompt.keys.shape

        def by_prompt(values_BghQx: Tensor) -> Tensor:
            """Make a group's completions the queries of their one prompt."""
            return values_BghQx[:, :, :, 0].unflatten(0, (prompts, -1)).permute(0, 2, 3, 1, 4)

        def by_completion(values_PghGx: Tensor) -> Tensor:
            return values_PghGx.permute(0, 3, 1, 2, 4).flatten(0, 1)[:, :, :, None]

        cached_P1 = self.cached_P[:, None]
        prompt_positions_1W = torch.arange(width, device=cached_P1.device)[None]
        completion_positions_PC = cached_P1 + torch.arange(completion.keys.shape[-2], device=cached_P1.device)
        position_P1 = cached_P1 + self.step_1
        in_prompt_PW = rule.is_visible(position_P1, prompt_positions_1W) & (prompt_positions_1W < cached_P1)
        in_completion_PC = rule.is_visible(position_P1, completion_positions_PC)

        query = query_BhQd.unflatten(1, (key_heads, -1))
        grouped_PghGd, rows_Bgh1 = by_prompt(query), query.shape[:-1]
        cache_scores = kernels_for(query.device).cache_scores
        with_prompt = cache_scores(grouped_PghGd.flatten(2, 3), prompt.keys)
        with_completion = cache_scores(like_cache(query), completion.keys)
        scores = [
            rule.scores(with_prompt.unflatten(2, grouped_PghGd.shape[2:4]), in_prompt_PW[:, None, None, None]),
            rule.scores(by_prompt(with_completion.view(*rows_Bgh1, -1)), in_completion_PC[:, None, None, None]),
        ]

        def weigh(on_prompt: Tensor, on_completion: Tensor) -> Tensor:
            from_completion = (like_cache(by_completion(on_completion)) @ completion.values).view(*rows_Bgh1, -1)
            return shared_matmul(on_prompt, prompt.values) + by_prompt(from_completion)

        return by_completion(rule.mix(scores, weigh, value_BgSd.dtype)).flatten(1, 2)
