"""Attention in decoding, for slots that may each attend to any prompt in the cache.

Each prompt has G seats. A slot in use has one, where its queries meet the prompt, so that a prompt is still read once.
The axes are those of `kv_cache`, with S = P x G seats, and x for those that are flattened.
"""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels import kernels_for
from ..kernels.attention import AttentionRule
from ..model.recurrent import Mixer
from .kv_cache import DecodeLayout


class Seats(NamedTuple):
    seat_B: Tensor
    slot_S: Tensor  # Any slot, for a seat that is free


@dataclass
class SlotLayout(DecodeLayout):
    """`places` is B x Q."""

    seats: Seats = field(kw_only=True)
    filled: int | None = field(kw_only=True, default=None)  # If so, no completion's cache is read beyond this.

    @cached_property
    def starts_B1(self) -> Tensor:
        """The position of each completion's first input."""
        cached_S = self.cached_P[:, None].expand(-1, len(self.seats.slot_S) // len(self.cached_P)).flatten()
        return cached_S.index_select(0, self.seats.seat_B)[:, None]

    def orders(self, key_heads: int) -> tuple[Tensor, Tensor]:
        """Indices that take rows from the order B, g to the order P, g, G, and back."""
        (seat_B, slot_S), prompts = self.seats, len(self.cached_P)
        heads_g1, seats = torch.arange(key_heads, device=seat_B.device)[:, None], len(slot_S) // prompts
        places_PgG = torch.arange(len(slot_S) * key_heads, device=seat_B.device).view(prompts, key_heads, seats)
        by_prompt = slot_S.view(prompts, 1, seats) * key_heads + heads_g1
        return by_prompt.flatten(), places_PgG.transpose(1, 2).flatten(0, 1).index_select(0, seat_B).flatten()

    def visible_keys(self, rule: AttentionRule, width: int, length: int) -> Tensor:
        """In the prompt and then in the completion."""
        starts_B11, device = self.starts_B1[..., None], self.places.device
        positions_BQ1, in_prompt_11W = (
            starts_B11 + self.places[..., None],
            torch.arange(width, device=device)[None, None],
        )
        in_prompt_BQW = rule.is_visible(positions_BQ1, in_prompt_11W) & (in_prompt_11W < starts_B11)
        in_completion_BQC = rule.is_visible(positions_BQ1, starts_B11 + torch.arange(length, device=device))
        return torch.cat([in_prompt_BQW, in_completion_BQC], -1)[:, None, None]

    def attend(self, rule: AttentionRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor:
        prompt, (keys_xCd, values_xCd) = self.caches_with(key_BgSd, value_BgSd)
        if self.filled:
            keys_xCd, values_xCd = keys_xCd.narrow(1, 0, self.filled), values_xCd.narrow(1, 0, self.filled)
        (slots, heads, queries, size), (prompts, key_heads, width, _) = query_BhQd.shape, prompt.keys.shape
        length, rows = keys_xCd.shape[1], heads // key_heads * queries
        by_prompt, by_slot = self.once(key_heads, partial(self.orders, key_heads))
        visible = self.once(rule.mask_function, partial(self.visible_keys, rule, width, length))

        def seated(values: Tensor) -> Tensor:
            return values.index_select(0, by_prompt).view(prompts, key_heads, -1, values.shape[-1])

        def unseated(values: Tensor) -> Tensor:
            return values.reshape(-1, rows, values.shape[-1]).index_select(0, by_slot)

        def weigh(weights_BghQS: Tensor) -> Tensor:
            on_prompt, on_completion = weights_BghQS.reshape(-1, rows, width + length).split([width, length], -1)
            mixed = torch.baddbmm(unseated(seated(on_prompt) @ prompt.values), on_completion, values_xCd)
            return mixed.view(*weights_BghQS.shape[:-1], -1)

        query, cache_scores = query_BhQd.reshape(-1, rows, size), kernels_for(query_BhQd.device).cache_scores
        products = torch.cat([unseated(cache_scores(seated(query), prompt.keys)), cache_scores(query, keys_xCd)], -1)
        scores = rule.scores(products.view(slots, key_heads, -1, queries, width + length), visible)
        return rule.mix([scores], weigh, value_BgSd.dtype).flatten(1, 2)


@dataclass
class SomeSlots:
    """The model runs on a few of a layout's slots. The others attend and write zeros."""

    layout: DecodeLayout
    chosen: Tensor

    def mix(self, mixer: Mixer, hidden_BQD: Tensor) -> Tensor:
        raise NotImplementedError("A model with recurrent layers runs on all its slots.")

    def attend(self, rule: AttentionRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor:
        def for_all(some: Tensor) -> Tensor:
            return some.new_zeros(len(self.layout.places), *some.shape[1:]).index_copy_(0, self.chosen, some)

        return self.layout.attend(rule, *map(for_all, (query_BhQd, key_BgSd, value_BgSd))).index_select(0, self.chosen)
