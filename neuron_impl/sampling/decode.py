"""The device's side of sampling: prefill, and a decoding step that adds one token to each completion of a wave.

A wave is as many completions as are decoded together, with one KV cache.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import Program
from ..backends.base import Repeat, repeated
from ..kernels import kernels_for
from ..kernels.token_sampling import RULED_OUT, filtered_probs, penalized, sample_tokens, square_side
from ..model.policy import Policy
from ..model.recurrent import State
from ..ops import pad_to
from ..packing.pack import Tokens
from ..torch_private import tree_map
from ..types import ModelFacts, SamplingFilters
from .cache_sizes import cache_width
from .kv_cache import DecodeLayout, KVCache
from .own_cache import OwnCache
from .prefill import padded, prefill_packed, prefill_padded

Prefilled = tuple[list[KVCache], list[KVCache], list[State]]  # The prompts' caches, and the completions' own


class Wave(NamedTuple):
    """What stays fixed while a wave of P x G completions is sampled, or a whole request by continuous batching."""

    cached_P: Tensor  # All of a prompt but its last token, which is the first input of each completion
    uniforms_BC2: Tensor
    temperature_1: Tensor
    penalty: tuple[Tensor, ...] = ()  # On repeats, if there is one


class DecodeState(NamedTuple):
    step_1: Tensor
    latest_B: Tensor
    tokens_BC: Tensor
    seen: tuple[Tensor, ...] = ()  # With that penalty, a mask of the tokens that each sequence has
    recurrent: Sequence[State] = ()


def drawn(
    logits_BV: Tensor, uniforms_B2: Tensor, wave: Wave, filters: SamplingFilters, seen: tuple[Tensor, ...]
) -> Tensor:
    # Padded now and not in `sample_tokens`, or XLA keeps the head's transposed layout, and reads it three times.
    logits_BV = pad_to(logits_BV, square_side(logits_BV) ** 2, value=RULED_OUT)
    for seen_BV, penalty_1 in zip(seen, wave.penalty, strict=True):
        logits_BV = penalized(logits_BV, seen_BV, penalty_1)
    probs_BV = filtered_probs(logits_BV, wave.temperature_1, filters, kernels_for(logits_BV.device).cut_offs)
    return sample_tokens(probs_BV, uniforms_B2)


def seen_in(sequences: Sequence[Tokens], wave: Wave, vocabulary: int) -> tuple[Tensor, ...]:
    """On the host."""
    if not wave.penalty:
        return ()
    seen_BV = torch.zeros(len(sequences), vocabulary)
    for seen_V, tokens in zip(seen_BV, sequences, strict=True):
        seen_V[list(tokens)] = 1
    return (seen_BV,)


def with_seen(seen: tuple[Tensor, ...], tokens_B: Tensor) -> tuple[Tensor, ...]:
    return tuple(
        torch.where(torch.arange(each.shape[1], device=each.device) == tokens_B[:, None], 1, each) for each in seen
    )


def advance(state: DecodeState, logits_BV: Tensor, wave: Wave, filters: SamplingFilters) -> DecodeState:
    latest_B = drawn(logits_BV, wave.uniforms_BC2.index_select(1, state.step_1)[:, 0], wave, filters, state.seen)
    tokens_BC = state.tokens_BC.index_copy(1, state.step_1, latest_B[:, None])
    return DecodeState(state.step_1 + 1, latest_B, tokens_BC, with_seen(state.seen, latest_B), state.recurrent)


@dataclass(frozen=True)
class Step:
    """Equal for equal programs, so that a captured graph is found again."""

    program: Program

    def __call__(self, carry: Any, fixed: Any) -> Any:
        return self.program(*carry, *fixed[0])


class Decoder:
    def __init__(self, policy: Policy, captures: bool = True, most_copied_bytes: int = 0) -> None:
        self.policy, self.placement, self.backend = policy, policy.placement, policy.backend
        # A step that has collectives is never captured as a graph.
        self.captures = captures and self.placement.topology.tensor_size == 1
        self.most_copied_bytes = most_copied_bytes  # For weights that are prepared for decoding
        self.packs_prompts = self.backend.takes_any_shape and not policy.mixers
        self.prefill_program = self.backend.program(self.prefill)
        self.step_programs: dict[SamplingFilters, Program] = {}
        self.repeat: Repeat = repeated
        self.weights: list[Tensor] = []  # Those that were made for decoding

    @property
    def reshapes_freely(self) -> bool:
        return self.backend.takes_any_shape and self.repeat is repeated

    @contextmanager
    def sampling(self, captures: bool = True) -> Iterator[None]:
        """Around the use of one KV cache. No weight may change inside it."""
        with ExitStack() as stack:
            if self.captures and captures:
                self.repeat = stack.enter_context(self.backend.replaying(self.policy.model))
            self.weights = stack.enter_context(self.policy.decoding(self.most_copied_bytes))
            try:
                yield
            finally:
                self.repeat, self.weights = repeated, []

    def repeated(self, program: Program, carry: Any, fixed: tuple[Any, ...]) -> Iterator[Any]:
        """`program` takes the parts of `carry` and then those of `fixed`, and gives the next `carry`."""
        return self.repeat(Step(program), carry, (fixed, self.weights))

    def step_program(self, filters: SamplingFilters) -> Program:
        if filters not in self.step_programs:
            step: Program = self.cached_step if self.policy.packed else self.plain_step
            self.step_programs[filters] = self.backend.program(
                partial(step, filters), [0] if self.policy.packed else []
            )
        return self.step_programs[filters]

    def begin(self, prompts: Sequence[Tokens], uniforms_BC2: Tensor, temperature: float, penalty: float) -> Wave:
        self.backend.follow(self.policy)
        cached_P = torch.tensor([len(prompt) - 1 for prompt in prompts])
        penalties = (torch.tensor([float(penalty)]),) if penalty != 1 else ()
        return self.backend.upload(Wave(cached_P, uniforms_BC2, torch.tensor([temperature]), penalties))

    def decode(
        self, prompts: Sequence[Tokens], width: int, wave: Wave, filters: SamplingFilters, facts: ModelFacts
    ) -> Iterator[Tensor]:
        """Gives the tokens so far, on the device, after each step."""
        completions, length, _ = wave.uniforms_BC2.shape
        step = self.step_program(filters)
        by_completion = [prompt for prompt in prompts for _ in range(completions // len(prompts))]
        start = DecodeState(
            torch.zeros(1, dtype=torch.long),
            torch.tensor([prompt[-1] for prompt in by_completion]),
            torch.zeros(completions, length, dtype=torch.long),
            seen_in(by_completion, wave, facts.vocabulary),
        )
        state = self.backend.upload(start)

        steps: Iterator[Any]
        if self.policy.packed:
            prompt_caches, completion_caches, recurrent = self.prefilled(prompts, width, wave)
            carry = completion_caches, state._replace(recurrent=recurrent)
            steps = self.repeated(step, carry, (prompt_caches, wave))
        elif facts.own_cache_bytes:
            cache = OwnCache(self.policy, by_completion, max(map(len, prompts)))
            steps = self.repeated(partial(own_cache_step, filters), (cache, state), (wave,))
        else:
            steps = self.repeated(
                step, (self.backend.upload(padded(by_completion, width + length - 1)), state), (wave,)
            )
        return (state.tokens_BC for _, state in islice(steps, length))

    def prefilled(self, prompts: Sequence[Tokens], width: int, wave: Wave) -> Prefilled:
        if self.packs_prompts:
            caches = self.packed_prefill(prompts, width)
            return caches, self.completion_caches(caches, *wave.uniforms_BC2.shape[:2]), []
        return self.prefill_program(self.backend.upload(padded(prompts, width)), wave)

    def packed_prefill(self, prompts: Sequence[Tokens], width: int) -> list[KVCache]:
        return prefill_packed(self.policy, prompts, width if self.reshapes_freely else cache_width(width))

    def prefill(self, ids_PW: Tensor, wave: Wave) -> Prefilled:
        caches, states = prefill_padded(self.policy, ids_PW, wave.cached_P)
        completions, length, _ = wave.uniforms_BC2.shape

        def for_each_completion(state: Tensor) -> Tensor:
            return torch.stack([state] * (completions // len(state)), 1).flatten(0, 1)

        empty = self.completion_caches(caches, completions, length)
        return self.sharded(caches), self.sharded(empty), tree_map(for_each_completion, states)

    def completion_caches(self, prompt_caches: list[KVCache], completions: int, length: int) -> list[KVCache]:
        def empty(like: Tensor) -> Tensor:
            return self.placement.merge_batch_and_heads(
                like.new_zeros(completions, like.shape[1], length, like.shape[3])
            )

        return tree_map(empty, prompt_caches)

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
        layout = DecodeLayout(prompt_caches, completion_caches, wave.cached_P, state.step_1, state.recurrent)
        with self.policy.running(), self.policy.for_few_rows(len(state.latest_B)):
            hidden_B1D = self.policy.hidden(state.latest_B[:, None], positions(state, wave), layout)
            state = state._replace(recurrent=layout.states)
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


def own_cache_step(
    filters: SamplingFilters, cache: OwnCache, state: DecodeState, wave: Wave
) -> tuple[OwnCache, DecodeState]:
    state = advance(state, cache.next_logits(), wave, filters)
    cache.append(state.latest_B)
    return cache, state


def positions(state: DecodeState, wave: Wave) -> Tensor:
    group_size = len(state.latest_B) // len(wave.cached_P)
    return (wave.cached_P[:, None] + state.step_1).expand(-1, group_size).reshape(-1, 1)
