"""The static KV cache, with prefix sharing: a prompt is stored once, and each completion has room for the longest.

Axes: P prompts, G completions of each (B = P x G), W prompt positions, C completion positions, and those of attention.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..kernels import kernels_for
from ..kernels.attention import AttentionRule, shared_matmul
from ..model.attention import attend
from ..model.recurrent import Mixer, State

PREFILL_BLOCK = 512

T = TypeVar("T")


class KVCache(NamedTuple):
    """A completions' cache has B and g as one axis, unless SPMD is to shard them."""

    keys: Tensor
    values: Tensor


def write_rows(cache: Tensor, axis: int, places: Tensor, rows: Tensor) -> Tensor:
    """A program donates its cache. XLA then writes in place by itself, and the others must be told."""
    return (Tensor.index_copy if cache.device.type == "xla" else Tensor.index_copy_)(cache, axis, places, rows)


@dataclass
class PrefillLayout:
    """Right-padded prompts, a block of queries at a time. Keeps each layer's keys and values, or its state."""

    positions_PW: Tensor
    cached_P: Tensor
    stored: list[KVCache] = field(default_factory=list)
    states: list[State] = field(default_factory=list)

    def mix(self, mixer: Mixer, hidden_PWD: Tensor) -> Tensor:
        """A state must end on a prompt's last token, so the padding is moved to the left and back."""
        width = hidden_PWD.shape[1]
        places_W, padding_P1 = torch.arange(width, device=hidden_PWD.device), width - self.cached_P[:, None]

        def from_places(values_PWD: Tensor, places_PW: Tensor) -> Tensor:
            return values_PWD.gather(1, places_PW.clamp(0, width - 1)[..., None].expand_as(values_PWD))

        output_PWD, state = mixer(from_places(hidden_PWD, places_W - padding_P1), None, places_W >= padding_P1)
        self.states.append(state)
        return from_places(output_PWD, places_W + padding_P1)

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
    """Q new tokens for each completion. Keeps each layer's cache with those written in, or its new state."""

    prompt_caches: list[KVCache]
    completion_caches: list[KVCache]
    cached_P: Tensor  # How many tokens of each prompt are in its cache
    places: Tensor  # Of the new tokens in their completions: one for all, or B x Q
    states_before: Sequence[State] = ()
    is_active_B: Tensor | None = None  # The others keep their states.
    stored: list[KVCache] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    for_all_layers: dict[Hashable, Any] = field(default_factory=dict)

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        if key not in self.for_all_layers:
            self.for_all_layers[key] = make()
        return self.for_all_layers[key]

    def mix(self, mixer: Mixer, hidden_BQD: Tensor) -> Tensor:
        output_BQD, state = mixer(hidden_BQD, before := self.states_before[len(self.states)], None)

        def updated(old: Tensor, new: Tensor) -> Tensor:
            if self.is_active_B is None:
                return new.to(old.dtype)
            return torch.where(self.is_active_B.view(-1, *[1] * (old.ndim - 1)), new.to(old.dtype), old)

        self.states.append(tuple(map(updated, before, state)))
        return output_BQD

    def written(self, cache: Tensor, new_BgQd: Tensor) -> Tensor:
        *leading, length, size = cache.shape
        if self.places.ndim == 1:
            return write_rows(cache, len(leading), self.places, new_BgQd.reshape(*leading, -1, size))

        def rows() -> Tensor:
            starts_Bg1 = torch.arange(math.prod(leading), device=cache.device).view(len(new_BgQd), -1, 1) * length
            return (starts_Bg1 + self.places[:, None]).flatten()

        flat = write_rows(cache.view(-1, size), 0, self.once(cache.shape, rows), new_BgQd.reshape(-1, size))
        return flat.view(cache.shape)

    def caches_with(self, key_BgSd: Tensor, value_BgSd: Tensor) -> tuple[KVCache, KVCache]:
        """This layer's: of the prompts, and of the completions with the new tokens."""
        prompt, completion = self.prompt_caches[len(self.stored)], self.completion_caches[len(self.stored)]
        self.stored.append(
            KVCache(self.written(completion.keys, key_BgSd), self.written(completion.values, value_BgSd))
        )
        return prompt, self.stored[-1]

    def visible(self, rule: AttentionRule, width: int, length: int) -> tuple[Tensor, Tensor]:
        """In the prompt, and in the completion. With one place for all, a prompt's masks have a single row."""
        cached_P11, device = self.cached_P[:, None, None], self.cached_P.device
        positions_PG1 = cached_P11 + self.places.view(len(cached_P11) if self.places.ndim == 2 else 1, -1, 1)
        prompt_positions_11W = torch.arange(width, device=device)[None, None]
        in_prompt_PGW = rule.is_visible(positions_PG1, prompt_positions_11W) & (prompt_positions_11W < cached_P11)
        in_completion_PGC = rule.is_visible(positions_PG1, cached_P11 + torch.arange(length, device=device))
        return in_prompt_PGW[:, None, None], in_completion_PGC[:, None, None]

    def attend(self, rule: AttentionRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor:
        prompt, completion = self.caches_with(key_BgSd, value_BgSd)
        (prompts, key_heads, width, _), queries = prompt.keys.shape, query_BhQd.shape[2]

        def like_cache(rows: Tensor) -> Tensor:
            return rows.reshape(*completion.keys.shape[:-2], -1, rows.shape[-1])

        def by_prompt(values_BghQx: Tensor) -> Tensor:
            """Make a group's completions the queries of their one prompt."""
            return values_BghQx.unflatten(0, (prompts, -1)).permute(0, 2, 3, 1, 4, 5).flatten(3, 4)

        def by_completion(values_PghGx: Tensor) -> Tensor:
            return values_PghGx.unflatten(3, (-1, queries)).permute(0, 3, 1, 2, 4, 5).flatten(0, 1)

        in_prompt, in_completion = self.once(
            rule.mask_function, partial(self.visible, rule, width, completion.keys.shape[-2])
        )
        query = query_BhQd.unflatten(1, (key_heads, -1))
        grouped_PghGd, rows_Bgh1 = by_prompt(query), query.shape[:-1]
        cache_scores = kernels_for(query.device).cache_scores
        with_prompt = cache_scores(grouped_PghGd.flatten(2, 3), prompt.keys)
        with_completion = cache_scores(like_cache(query), completion.keys)
        scores = [
            rule.scores(with_prompt.unflatten(2, grouped_PghGd.shape[2:4]), in_prompt),
            rule.scores(by_prompt(with_completion.view(*rows_Bgh1, -1)), in_completion),
        ]

        def weigh(on_prompt: Tensor, on_completion: Tensor) -> Tensor:
            from_completion = (like_cache(by_completion(on_completion)) @ completion.values).view(*rows_Bgh1, -1)
            return shared_matmul(on_prompt, prompt.values) + by_prompt(from_completion)

        return by_completion(rule.mix(scores, weigh, value_BgSd.dtype)).flatten(1, 2)
