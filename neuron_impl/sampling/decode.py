"""The device's side of sampling: prefill, and a decoding step that adds one token to each completion of a wave.

A wave is as many completions as are decoded together, with one KV cache.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import Program
from ..backends.base import repeated
from ..kernels import kernels_for
from ..kernels.small_matmul import for_few_rows
from ..kernels.token_sampling import RULED_OUT, filtered_probs, sample_tokens, square_side
from ..model.policy import Policy
from ..ops import pad_to
from ..packing.buckets import power_of_two
from ..packing.pack import Tokens
from ..torch_private import tree_map
from ..types import SamplingFilters
from .kv_cache import DecodeLayout, KVCache, PrefillLayout

SMALLEST_PROMPT_CACHE = 128
PREFILL_TOKENS = 16384


class Wave(NamedTuple):
    """What stays fixed while a wave of P x G completions is sampled."""

    cached_P: Tensor  # All of a prompt but its last token, which is the first input of each completion
    uniforms_BC2: Tensor
    temperature_1: Tensor


class DecodeState(NamedTuple):
    step_1: Tensor
    latest_B: Tensor
    tokens_BC: Tensor


def cache_width(prompt_width: int) -> int:
    """Coarser than the prompt buckets, so that they share the graph that decodes."""
    return power_of_two(max(prompt_width, SMALLEST_PROMPT_CACHE))


def advance(state: DecodeState, logits_BV: Tensor, wave: Wave, filters: SamplingFilters) -> DecodeState:
    # Padded now and not in `sample_tokens`, or XLA keeps the head's transposed layout, and reads it three times.
    logits_BV = pad_to(logits_BV, square_side(logits_BV) ** 2, value=RULED_OUT)
    probs_BV = filtered_probs(logits_BV, wave.temperature_1, filters, kernels_for(logits_BV.device).cut_offs)
    latest_B = sample_tokens(probs_BV, wave.uniforms_BC2.index_select(1, state.step_1)[:, 0])
    return DecodeState(state.step_1 + 1, latest_B, state.tokens_BC.index_copy(1, state.step_1, latest_B[:, None]))


class Decoder:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.placement, self.backend = policy, policy.placement, policy.backend
        self.prefill_program = self.backend.program(self.prefill)
        self.step_programs: dict[SamplingFilters, Program] = {}

    def step_program(self, filters: SamplingFilters) -> Program:
        if filters not in self.step_programs:
            step: Program = self.cached_step if self.policy.packed else self.plain_step
            self.step_programs[filters] = self.backend.program(
                partial(step, filters), [0] if self.policy.packed else []
            )
        return self.step_programs[filters]

    def decode(
        self, prompts: Sequence[Tokens], width: int, uniforms_BC2: Tensor, temperature: float, filters: SamplingFilters
    ) -> Iterator[Tensor]:
        """Gives the tokens so far, on the device, after each step."""
        self.backend.follow(self.policy)
        step = self.step_program(filters)
        completions, length, _ = uniforms_BC2.shape
        group_size = completions // len(prompts)
        cached_P = torch.tensor([len(prompt) - 1 for prompt in prompts])
        ids_PW = torch.stack([pad_to(torch.tensor(prompt), width) for prompt in prompts])
        latest_B = torch.tensor([prompt[-1] for prompt in prompts]).repeat_interleave(group_size)
        start = DecodeState(
            torch.zeros(1, dtype=torch.long), latest_B, torch.zeros(completions, length, dtype=torch.long)
        )
        wave, state = self.backend.upload((Wave(cached_P, uniforms_BC2, torch.tensor([temperature])), start))

        steps: Iterator[Any]
        if self.policy.packed:
            prompt_caches, completion_caches = self.prefill_program(self.backend.upload(ids_PW), wave)
            # A step that has collectives, as under tensor parallelism, is never captured as a graph.
            is_local = self.placement.topology.tensor_size == 1
            repeat = partial(self.backend.repeated, model=self.policy) if is_local else repeated
            steps = repeat(lambda carry: step(*carry, prompt_caches, wave), (completion_caches, state))
        else:
            ids_BL = self.backend.upload(pad_to(ids_PW, width + length - 1).repeat_interleave(group_size, 0))
            steps = repeated(lambda carry: step(*carry, wave), (ids_BL, state))
        return (state.tokens_BC for _, state in islice(steps, length))

    def prefill(self, ids_PW: Tensor, wave: Wave) -> tuple[list[KVCache], list[KVCache]]:
        # Padding sits one past the last cached position, where no real token sees it.
        positions_PW = torch.minimum(torch.arange(ids_PW.shape[1], device=ids_PW.device), wave.cached_P[:, None])
        stored = self.prompt_states(ids_PW, positions_PW)
        completions, length, _ = wave.uniforms_BC2.shape
        width = cache_width(ids_PW.shape[1])

        def empty(like: Tensor) -> Tensor:
            return self.placement.merge_batch_and_heads(
                like.new_zeros(completions, like.shape[1], length, like.shape[3])
            )

        return (
            self.sharded([KVCache(*(pad_to(states, width, dim=2) for states in layer)) for layer in stored]),
            self.sharded([KVCache(*map(empty, layer)) for layer in stored]),
        )

    def prompt_states(self, ids_PW: Tensor, positions_PW: Tensor) -> list[KVCache]:
        """A few prompts at a time, since a token's activations take several times the room of its keys and values."""
        at_once, parts = max(PREFILL_TOKENS // ids_PW.shape[1], 1), []
        for start in range(0, len(ids_PW), at_once):
            layout = PrefillLayout(positions_PW[start : start + at_once])
            with self.policy.running():
                self.policy.hidden(ids_PW[start : start + at_once], layout.positions_PW, layout)
            parts.append(layout.stored)
        return tree_map(lambda *states: torch.cat(states), *parts) if len(parts) > 1 else parts[0]

    def sharded(self, caches: list[KVCache]) -> list[KVCache]:
        return [KVCache(*(self.placement.shard_batch(states, heads_axis=1) for states in layer)) for layer in caches]

    def cached_step(
        self,
        filters: SamplingFilters,
        completion_caches: list[KVCache],
        state: DecodeState,
        prompt_caches: list[KVCache],
        wave: Wave,
    ) -> tuple[list[KVCache], DecodeState]:
        layout = DecodeLayout(prompt_caches, completion_caches, wave.cached_P, state.step_1)
        with self.policy.running(), for_few_rows(self.backend.hardware, len(state.latest_B)):
            hidden_B1D = self.policy.hidden(state.latest_B[:, None], positions(state, wave), layout)
            return self.sharded(layout.stored), advance(state, self.policy.logits(hidden_B1D[:, 0]), wave, filters)

    def plain_step(
        self, filters: SamplingFilters, ids_BL: Tensor, state: DecodeState, wave: Wave
    ) -> tuple[Tensor, DecodeState]:
        """A model that cannot use the static KV cache reads all its tokens again."""
        current_BL = torch.arange(ids_BL.shape[1], device=ids_BL.device) == positions(state, wave)
        ids_BL = torch.where(current_BL, state.latest_B[:, None], ids_BL)
        with self.policy.running():
            logits_BV = torch.where(current_BL[..., None], self.policy.plain_logits(ids_BL), 0).sum(1).float()
        return ids_BL, advance(state, logits_BV, wave, filters)


def positions(state: DecodeState, wave: Wave) -> Tensor:
    group_size = len(state.latest_B) // len(wave.cached_P)
    return (wave.cached_P[:, None] + state.step_1).expand(-1, group_size).reshape(-1, 1)
