"""The device's side of continuous batching: each slot has its own position, and attends to any one of the prompts.

Axes: B slots, P prompts in the cache, N completions in the request, and K tokens that the host has yet to read.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..backends import Program
from ..model.recurrent import State
from ..packing.pack import Tokens
from ..torch_private import tree_map
from ..types import SamplingFilters
from .decode import Decoder, Wave, drawn, with_seen
from .kv_cache import KVCache, write_rows
from .prefill import padded, prefill_padded
from .slot_layout import Seats, SlotLayout


class Memory(NamedTuple):
    """What a sequence remembers beside its keys and values. The first axis is of slots, or of prompts."""

    seen: tuple[Tensor, ...]  # With a penalty on repeats, a mask of its tokens
    recurrent: list[State]


class Prompts(NamedTuple):
    caches: list[KVCache]
    memory: Memory


class SlotState(NamedTuple):
    steps_B: Tensor
    tokens_BK: Tensor  # The latest, which is the next input, is last.
    memory: Memory


class Assignment(NamedTuple):
    completion_B: Tensor  # The place in the request of each slot's completion
    seats: Seats


def by_slot(of_prompts: Memory, prompt_B: Tensor) -> Memory:
    return tree_map(lambda by_prompt: by_prompt.index_select(0, prompt_B), of_prompts)


class SlotPrograms:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.policy, self.backend = decoder, decoder.policy, decoder.backend
        self.prefill_program = self.backend.program(self.prefill)
        self.store_program = self.backend.program(self.store, [0])
        self.empty_program = self.backend.program(self.empty)
        self.admit_program = self.backend.program(self.admit, [0])
        self.step_programs: dict[tuple[SamplingFilters, int | None], Program] = {}

    def step_program(self, filters: SamplingFilters, filled: int | None) -> Program:
        """It reads the first `filled` places of the completions' cache, or all."""
        if (filters, filled) not in self.step_programs:
            self.step_programs[filters, filled] = self.backend.program(partial(self.step, filters, filled), [0])
        return self.step_programs[filters, filled]

    def prefilled(self, prompts: Sequence[Tokens], width: int, seen: tuple[Tensor, ...]) -> Prompts:
        if self.decoder.packs_prompts:
            return Prompts(self.decoder.packed_prefill(prompts, width), Memory(self.backend.upload(seen), []))
        cached_P = torch.tensor([len(prompt) - 1 for prompt in prompts])
        ids_PW, cached_P, seen = self.backend.upload((padded(prompts, width), cached_P, seen))
        caches, recurrent = self.prefill_program(ids_PW, cached_P)
        return Prompts(caches, Memory(seen, recurrent))

    def prefill(self, ids_PW: Tensor, cached_P: Tensor) -> tuple[list[KVCache], list[State]]:
        return prefill_padded(self.policy, ids_PW, cached_P)

    def store(self, kept: Prompts, new: Prompts, places: Tensor) -> Prompts:
        return tree_map(lambda old, rows: write_rows(old, 0, places, rows), kept, new)

    def empty(self, prompts: Prompts, zeros_BC: Tensor) -> tuple[list[KVCache], Memory]:
        caches = self.decoder.completion_caches(prompts.caches, *zeros_BC.shape)
        return caches, by_slot(prompts.memory, zeros_BC[:, 0])

    def admit(self, memory: Memory, of_prompts: Memory, prompt_B: Tensor, is_new_B: Tensor) -> Memory:
        def started(old: Tensor, new: Tensor) -> Tensor:
            return torch.where(is_new_B.view(-1, *[1] * (old.ndim - 1)), new, old)

        return tree_map(started, memory, by_slot(of_prompts, prompt_B))

    def step(
        self,
        filters: SamplingFilters,
        filled: int | None,
        caches: list[KVCache],
        slots: SlotState,
        prompt_caches: list[KVCache],
        wave: Wave,
        assignment: Assignment,
    ) -> tuple[list[KVCache], SlotState]:
        """A slot whose completion has ended goes on, and nothing reads what it gives."""
        length, seats = wave.uniforms_BC2.shape[1], assignment.seats
        places_B1 = slots.steps_B.clamp(max=(filled or length) - 1)[:, None]
        layout = SlotLayout(
            prompt_caches, caches, wave.cached_P, places_B1, slots.memory.recurrent, seats=seats, filled=filled
        )
        uniforms_B2 = wave.uniforms_BC2.flatten(0, 1).index_select(
            0, assignment.completion_B * length + places_B1[:, 0]
        )
        with self.policy.running(), self.policy.for_few_rows(len(places_B1)):
            hidden_B1D = self.policy.hidden(slots.tokens_BK[:, -1:], layout.starts_B1 + places_B1, layout)
            logits_BV = self.policy.logits(hidden_B1D[:, 0])
        latest_B = drawn(logits_BV, uniforms_B2, wave, filters, slots.memory.seen)
        tokens_BK = torch.cat([slots.tokens_BK[:, 1:], latest_B[:, None]], 1)
        memory = Memory(with_seen(slots.memory.seen, latest_B), layout.states)
        return layout.stored, SlotState(slots.steps_B + 1, tokens_BK, memory)
