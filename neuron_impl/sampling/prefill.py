"""The pass over the prompts, which fills their KV cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..kernels.attention import AttentionRule
from ..model.attention import PackedLayout
from ..model.policy import Policy
from ..model.recurrent import State
from ..ops import pad_to
from ..packing.buckets import fitted_shape
from ..packing.pack import RowPlan, Tokens, build_row, common_prefix
from ..torch_private import tree_map
from .cache_sizes import cache_width
from .kv_cache import KVCache, PrefillLayout

PREFILL_TOKENS = 16384  # At a time, since a token's activations take several times the room of its keys and values


def padded(prompts: Sequence[Tokens], width: int) -> Tensor:
    return torch.stack([pad_to(torch.tensor(prompt), width) for prompt in prompts])


def prefill_padded(policy: Policy, ids_PW: Tensor, cached_P: Tensor) -> tuple[list[KVCache], list[State]]:
    """In static shapes. Gives the caches, and the states of any recurrent layers."""
    # Padding sits one past the last cached position, where no real token sees it.
    positions_PW = torch.minimum(torch.arange(ids_PW.shape[1], device=ids_PW.device), cached_P[:, None])
    at_once, parts = max(PREFILL_TOKENS // ids_PW.shape[1], 1), []
    for some in (slice(start, start + at_once) for start in range(0, len(ids_PW), at_once)):
        layout = PrefillLayout(positions_PW[some], cached_P[some])
        with policy.running():
            policy.hidden(ids_PW[some], layout.positions_PW, layout)
        parts.append((layout.stored, layout.states))
    stored, states = tree_map(lambda *each: torch.cat(each), *parts) if len(parts) > 1 else parts[0]
    return [KVCache(*(pad_to(each, cache_width(ids_PW.shape[1]), dim=2) for each in layer)) for layer in stored], states


@dataclass
class PackedPrefillLayout(PackedLayout):
    """Keeps each layer's keys and values, of each prompt's places in the row."""

    places_PW: Tensor = field(kw_only=True)
    stored: list[KVCache] = field(default_factory=list)

    def attend(self, rule: AttentionRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor) -> Tensor:
        by_prompt = (each[0][:, self.places_PW].transpose(0, 1).contiguous() for each in (key_BgSd, value_BgSd))
        self.stored.append(KVCache(*by_prompt))
        return super().attend(rule, query_BhQd, key_BgSd, value_BgSd)


def prefill_packed(policy: Policy, prompts: Sequence[Tokens], width: int) -> list[KVCache]:
    """With no padding, equal prompts once, and what all the prompts begin with only once in a row."""
    distinct = list(dict.fromkeys(map(tuple, prompts)))
    parts = [prefill_row(policy, some, width) for some in in_rows(distinct)]
    caches = tree_map(lambda *each: torch.cat(each), *parts) if len(parts) > 1 else parts[0]
    if len(distinct) == len(prompts):
        return caches
    places_P = policy.backend.upload(torch.tensor([distinct.index(tuple(prompt)) for prompt in prompts]))
    return tree_map(lambda each: each.index_select(0, places_P), caches)


def in_rows(prompts: Sequence[Tokens]) -> Iterator[Sequence[Tokens]]:
    shared = common_prefix(prompts)
    start, tokens = 0, shared
    for end, prompt in enumerate(prompts):
        if end > start and tokens + len(prompt) - shared > PREFILL_TOKENS:
            yield prompts[start:end]
            start, tokens = end, shared
        tokens += len(prompt) - shared
    yield prompts[start:]


def prefill_row(policy: Policy, prompts: Sequence[Tokens], width: int) -> list[KVCache]:
    shared, count = common_prefix(prompts), len(prompts)
    plan = RowPlan([[index] for index in range(count)], shared + sum(len(prompt) - 1 - shared for prompt in prompts))
    shape = fitted_shape(max(plan.tokens, 1), 0, max(map(len, prompts)))
    row = build_row(plan, prompts, [()] * count, shape, shared=shared)
    places, start = [], shared
    for prompt in prompts:
        end = start + len(prompt) - 1 - shared
        places.append(pad_to(torch.tensor([*range(shared), *range(start, end)], dtype=torch.long), width))
        start = end
    row, places_PW = policy.backend.upload((row, torch.stack(places)))
    layout = PackedPrefillLayout(row, places_PW=places_PW)
    with policy.running():
        policy.hidden(row.ids_N[None], row.positions_N[None], layout)
    return layout.stored
