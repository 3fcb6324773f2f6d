"""Sampling episodes of several turns, each from its KV cache.

Each slot of a wave has its own position. A slot pauses when its turn ends, and the others go on. A tool's answer is
then appended to its tokens, and the model reads that into the same cache.

Axes: B slots, L = C + 1 tokens in each, of which the first is the prompt's last, and Q tokens that are read at once.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..backends import Program
from ..model.recurrent import State
from ..ops import pad_to
from ..types import SamplingFilters
from .decode import Decoder, Prefilled, Wave, drawn, seen_in, with_seen
from .kv_cache import DecodeLayout, KVCache
from .scheduler import LocalSampler
from .slot_layout import Seats, SlotLayout, SomeSlots

READ_AT_ONCE = 16  # What is left over of an answer is read a token at a time, while the other slots sample.
PATIENCE_IF_IDLE, PATIENCE_IF_BUSY = 0.05, 0.002  # Seconds to wait for tools


class Episodes(Protocol):
    prompts: list[list[int]]
    seeds: list[int]

    @property
    def is_waiting(self) -> bool:
        """For any tool."""

    def end_turn(self, episode: int, tokens: list[int]) -> None: ...

    def answered(self, patience: float) -> dict[int, list[int]]:
        """The tokens that each episode is to read, for those that can now go on."""


class Slots(NamedTuple):
    tokens_BL: Tensor
    known_B: Tensor  # How many of those are set
    cached_B: Tensor  # How many the model has read
    is_running_B: Tensor
    seen: tuple[Tensor, ...]
    recurrent: list[State]


class TurnPrograms:
    def __init__(self, decoder: Decoder) -> None:
        self.decoder, self.policy, self.backend = decoder, decoder.policy, decoder.backend
        self.read_program = self.backend.program(self.read, [0])
        self.step_programs: dict[SamplingFilters, Program] = {}

    def step_program(self, filters: SamplingFilters) -> Program:
        if filters not in self.step_programs:
            self.step_programs[filters] = self.backend.program(partial(self.step, filters), [0])
        return self.step_programs[filters]

    def feed(
        self,
        caches: list[KVCache],
        slots: Slots,
        prompts: list[KVCache],
        wave: Wave,
        active_B: Tensor,
        count: int,
        chosen: Tensor | None = None,
    ) -> tuple[Tensor, DecodeLayout]:
        """A slot that is not active writes past what it has read, where it will write again before anything looks."""
        last, device = slots.tokens_BL.shape[1] - 2, active_B.device
        places_BQ = (slots.cached_B[:, None] + torch.arange(count, device=device)).clamp(max=last)
        fields = prompts, caches, wave.cached_P, places_BQ, slots.recurrent, active_B
        in_order_B = torch.arange(len(active_B), device=device)
        # It has half the operators, but a compiler does better without its indices.
        layout = (
            SlotLayout(*fields, seats=Seats(in_order_B, in_order_B))
            if self.backend.takes_any_shape
            else DecodeLayout(*fields)
        )
        starts_B1 = wave.cached_P[:, None].expand(-1, len(active_B) // len(wave.cached_P)).reshape(-1, 1)
        ids_BQ, positions_BQ = slots.tokens_BL.gather(1, places_BQ), starts_B1 + places_BQ
        if chosen is None:
            return self.policy.hidden(ids_BQ, positions_BQ, layout), layout
        return self.policy.hidden(ids_BQ[chosen], positions_BQ[chosen], SomeSlots(layout, chosen)), layout

    def read(
        self, caches: list[KVCache], slots: Slots, prompts: list[KVCache], wave: Wave
    ) -> tuple[list[KVCache], Tensor, list[State]]:
        active_B = slots.is_running_B & (slots.known_B - slots.cached_B > READ_AT_ONCE)
        takes_some = self.decoder.backend.takes_any_shape and not self.policy.mixers
        chosen = active_B.nonzero()[:, 0] if takes_some else None
        with self.policy.running():
            _, layout = self.feed(caches, slots, prompts, wave, active_B, READ_AT_ONCE, chosen)
        return self.decoder.sharded(layout.stored), slots.cached_B + READ_AT_ONCE * active_B.long(), layout.states

    def step(
        self,
        filters: SamplingFilters,
        caches: list[KVCache],
        slots: Slots,
        prompts: list[KVCache],
        wave: Wave,
        stops_S: Tensor,
    ) -> tuple[list[KVCache], Slots]:
        tokens_BL, known_B, cached_B, is_running_B, seen, _ = slots
        with self.policy.running(), self.policy.for_few_rows(len(known_B)):
            hidden_B1D, layout = self.feed(caches, slots, prompts, wave, is_running_B, 1)
            uniforms_B2 = wave.uniforms_BC2.gather(1, layout.places[:, :, None].expand(-1, -1, 2))[:, 0]
            sampled_B = drawn(self.policy.logits(hidden_B1D[:, 0]), uniforms_B2, wave, filters, seen)
        is_new_B, places_L = (
            is_running_B & (cached_B + 1 == known_B),
            torch.arange(tokens_BL.shape[1], device=known_B.device),
        )
        has_ended_B = (sampled_B[:, None] == stops_S).any(-1) | (known_B + 1 == len(places_L))
        return self.decoder.sharded(layout.stored), Slots(
            torch.where(is_new_B[:, None] & (places_L == known_B[:, None]), sampled_B[:, None], tokens_BL),
            known_B + is_new_B.long(),
            cached_B + is_running_B.long(),
            is_running_B & ~(is_new_B & has_ended_B),
            with_seen(seen, torch.where(is_new_B, sampled_B, -1)),
            layout.states,
        )


@dataclass
class Slot:
    """The host's copy."""

    episode: int
    prompt: list[int]
    is_running: bool
    completion: list[int] = field(default_factory=list)
    cached: int = 0
    turn_start: int = 0


class EpisodeWave:
    def __init__(
        self, sampler: LocalSampler, programs: TurnPrograms, slots: list[Slot], prefilled: Prefilled, wave: Wave
    ) -> None:
        self.sampler, self.programs, self.slots, self.wave = sampler, programs, slots, wave
        self.config, self.backend = sampler.config, programs.backend
        self.prompt_caches, self.caches, self.recurrent = prefilled
        self.stops_S = self.backend.upload(torch.tensor(sorted(sampler.stop_ids) or [-1]))
        self.steps = self.start()

    def on_device(self) -> Slots:
        slots, length = self.slots, self.config.max_completion_length + 1
        tokens_BL = torch.stack([pad_to(torch.tensor(each.prompt[-1:] + each.completion), length) for each in slots])
        columns = zip(*((len(each.completion) + 1, each.cached, each.is_running) for each in slots), strict=True)
        seen = seen_in([each.prompt + each.completion for each in slots], self.wave, self.sampler.facts.vocabulary)
        known_B, cached_B, is_running_B = map(torch.tensor, columns)
        uploaded = self.backend.upload(Slots(tokens_BL, known_B, cached_B, is_running_B, seen, []))
        return uploaded._replace(recurrent=self.recurrent)

    def start(self, least_reads: int = 0) -> Iterator[tuple[list[KVCache], Slots]]:
        """From the host's copy, as it now stands."""
        state, fixed = self.on_device(), (self.prompt_caches, self.wave)
        unread = max((len(each.completion) - each.cached for each in self.slots if each.is_running), default=0)
        for _ in range(max(unread // READ_AT_ONCE, least_reads) if self.sampler.facts.resumes_scan else 0):
            self.caches, cached_B, recurrent = self.programs.read_program(self.caches, state, *fixed)
            state = state._replace(cached_B=cached_B, recurrent=recurrent)
        step = self.programs.step_program(SamplingFilters.of(self.config))
        return self.programs.decoder.repeated(step, (self.caches, state), (*fixed, self.stops_S))

    def run(self, episodes: Episodes) -> None:
        by_episode = {slot.episode: slot for slot in self.slots if slot.is_running}
        while (is_busy := any(slot.is_running for slot in self.slots)) or episodes.is_waiting:
            self.sampler.ranks.give_up_if_failed()
            if is_busy:
                self.advance(episodes)
            is_busy = any(slot.is_running for slot in self.slots)
            answers = episodes.answered(PATIENCE_IF_BUSY if is_busy else PATIENCE_IF_IDLE)
            for episode, tokens in answers.items():
                slot = by_episode[episode]
                slot.completion += tokens
                slot.is_running, slot.turn_start = True, len(slot.completion)
            if answers:
                self.steps = self.start()

    def advance(self, episodes: Episodes) -> None:
        ((self.caches, state),) = deque(islice(self.steps, self.config.sampling_chunk_tokens), maxlen=1)
        self.recurrent = state.recurrent
        on_host = self.backend.download((state.tokens_BL, state.known_B, state.cached_B, state.is_running_B))
        columns = (each.tolist() for each in on_host)
        for slot, tokens, known, cached, is_running in zip(self.slots, *columns, strict=True):
            slot.completion, slot.cached = tokens[1:known], cached
            if slot.is_running and not is_running:
                episodes.end_turn(slot.episode, slot.completion[slot.turn_start :])
            slot.is_running = is_running


@dataclass
class EpisodeSampler:
    sampler: LocalSampler
    programs: TurnPrograms

    def __call__(self, episodes: Episodes) -> None:
        for prompts, width, indices in self.sampler.waves(episodes.prompts):
            with self.sampler.decoder.sampling():
                self.wave_of(prompts, width, indices, [episodes.seeds[index] for index in indices]).run(episodes)

    def warm_up(self, prompt_length: int) -> None:
        width, prompts, per_prompt = self.sampler.shape_for(prompt_length)
        indices = list(range(prompts * per_prompt))
        least_reads = int(not self.sampler.decoder.packs_prompts)
        with self.sampler.decoder.sampling():
            next(self.wave_of([[0] * prompt_length] * prompts, width, indices, indices).start(least_reads))

    def wave_of(self, prompts: list[list[int]], width: int, indices: list[int], seeds: list[int]) -> EpisodeWave:
        """An index that comes again only fills the wave."""
        decoder, per_prompt, wave = (
            self.sampler.decoder,
            len(indices) // len(prompts),
            self.sampler.begin(prompts, seeds),
        )
        slots = [
            Slot(index, prompts[place // per_prompt], indices.index(index) == place)
            for place, index in enumerate(indices)
        ]
        return EpisodeWave(self.sampler, self.programs, slots, decoder.prefilled(prompts, width, wave), wave)
