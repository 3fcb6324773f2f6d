"""The host's side of continuous batching: a slot whose completion has ended takes the next one.

Where shapes are free to change, slots that nothing waits for are dropped, and only the cache's filled part is read.
"""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import torch
from torch import Tensor

from ..packing.buckets import power_of_two
from ..torch_private import tree_leaves, tree_map
from ..types import SamplingFilters
from .cache_sizes import PoolShape
from .decode import Wave, seen_in
from .request import Request
from .slot_layout import Seats
from .slots import Assignment, Prompts, SlotPrograms, SlotState

READS_IN_A_COMPLETION = 4  # At least, while others wait. A slot then idles for an eighth of its time, at most.
SHRINK_AT = 0.75  # Of the slots still in use
LEAST_FILLED_IN_A_GRAPH = 1024  # A capture takes longer than reading a shorter cache would.


@dataclass
class Running:
    index: int  # In the request
    place: int  # Of its prompt in the cache


class ContinuousBatch:
    def __init__(self, programs: SlotPrograms, request: Request, shape: PoolShape, wave: Wave, vocabulary: int) -> None:
        """`wave` has the uniform numbers of the whole request."""
        self.programs, self.decoder, self.backend = programs, programs.decoder, programs.backend
        self.request, self.config, self.shape = request, request.config, shape
        self.wave, self.vocabulary = wave, vocabulary
        self.unloaded = deque(request.runs(shape.seats))
        self.waiting = deque[Running]()  # Those whose prompts are in the cache
        self.running: list[Running | None] = [None] * shape.slots
        self.cached = [0] * shape.prompts
        self.prompts = self.prefilled(range(shape.prompts), shape.prompts)
        zeros_BC = torch.zeros(shape.slots, self.config.max_completion_length, dtype=torch.long)
        self.caches, self.memory = programs.empty_program(self.prompts, self.backend.upload(zeros_BC))
        self.steps: Iterator[Any] | None = None
        self.filled: int | None = None

    @property
    def in_use(self) -> list[Running]:
        return [each for each in self.running if each]

    def chunks(self) -> Iterator[None]:
        """Samples the request, and pauses after each read of the device."""
        while self.admit():
            self.shrink()
            self.advance()
            yield

    def warm_up(self) -> None:
        """Meet every graph."""
        self.admit()
        if not self.backend.takes_any_shape:
            self.load([0])
        self.filled = self.to_read(1)
        next(self.start())

    def prefilled(self, places: range | list[int], size: int) -> Prompts:
        """The next prompts, for those places in the cache. Repeats make them up to `size`."""
        prompts = []
        for place in places[: len(self.unloaded)]:
            run = self.unloaded.popleft()
            self.waiting += (Running(index, place) for index in run)
            prompts.append(self.request.prompts[run[0]])
            self.cached[place] = len(prompts[-1]) - 1
        prompts += self.request.prompts[:1] * (size - len(prompts))
        seen = seen_in(prompts, self.wave, self.vocabulary)
        return self.programs.prefilled(prompts, self.shape.width, seen)

    def load(self, places: list[int]) -> None:
        for some in [places] if self.backend.takes_any_shape else [[place] for place in places]:
            new, places_P = self.prefilled(some, len(some)), self.backend.upload(torch.tensor(some))
            self.prompts = self.programs.store_program(self.prompts, new, places_P)

    def admit(self) -> bool:
        """Whether any slot is in use."""
        free = [slot for slot, each in enumerate(self.running) if each is None]
        if len(free) > len(self.waiting) and self.unloaded:
            taken = {each.place for each in (*self.in_use, *self.waiting)}
            if places := [place for place in range(len(self.cached)) if place not in taken]:
                self.load(places[: len(self.unloaded)])
        new = free[: len(self.waiting)]
        for slot in new:
            self.running[slot], self.steps = self.waiting.popleft(), None
        if new and tree_leaves(self.memory):
            prompt_B = torch.tensor([each.place if each else 0 for each in self.running])
            is_new_B = torch.zeros(len(prompt_B), dtype=torch.bool).index_fill(0, torch.tensor(new), True)
            self.memory = self.programs.admit_program(
                self.memory, self.prompts.memory, *self.backend.upload((prompt_B, is_new_B))
            )
        return bool(self.in_use)

    def shrink(self) -> None:
        in_use, is_long = self.in_use, (self.filled or 0) > LEAST_FILLED_IN_A_GRAPH
        share = SHRINK_AT if self.decoder.reshapes_freely else 0.5 * (self.backend.takes_any_shape and is_long)
        if self.unloaded or len(in_use) > share * len(self.running):
            return
        slots = [slot for slot, each in enumerate(self.running) if each]
        places = sorted({each.place for each in in_use})
        slots_B, places_P = self.backend.upload((torch.tensor(slots), torch.tensor(places)))
        self.steps = None
        self.backend.forget_graph()
        for layer, cache in enumerate(self.caches):  # One at a time, so that no second cache is held
            self.caches[layer] = tree_map(
                lambda each: each.unflatten(0, (len(self.running), -1))[slots_B].flatten(0, 1), cache
            )
        for layer, cache in enumerate(self.prompts.caches):
            self.prompts.caches[layer] = tree_map(lambda each: each[places_P], cache)
        self.memory = tree_map(lambda each: each[slots_B], self.memory)
        self.running = [Running(each.index, places.index(each.place)) for each in in_use]
        self.cached = [self.cached[place] for place in places]
        self.shape = self.shape._replace(seats=max(Counter(each.place for each in in_use).values()))

    def advance(self) -> None:
        lengths = [len(self.request.tokens[each.index]) for each in self.in_use]
        steps = min(self.config.sampling_chunk_tokens, self.request.length - max(lengths))
        if self.waiting or self.unloaded:
            steps = min(steps, max(int(self.request.mean_length() / READS_IN_A_COMPLETION), 1))
        if (filled := self.to_read(max(lengths) + steps)) != self.filled or self.steps is None:
            self.filled = filled
            self.steps = self.start()
        ((self.caches, slots),) = deque(islice(self.steps, steps), maxlen=1)
        self.memory, tokens_BK = slots.memory, self.backend.download(slots.tokens_BK)[:, -steps:]
        for slot, (each, tokens) in enumerate(zip(self.running, tokens_BK.tolist(), strict=True)):
            if each and self.request.add(each.index, tokens):
                self.running[slot] = None

    def to_read(self, filled: int) -> int | None:
        if not self.backend.takes_any_shape:
            return None
        rounded = filled if self.decoder.reshapes_freely else power_of_two(max(filled, LEAST_FILLED_IN_A_GRAPH))
        return min(rounded, self.config.max_completion_length)

    def start(self) -> Iterator[Any]:
        """From the host's record, as it now stands."""
        request, rows = self.request, []
        slot_S = torch.zeros(len(self.cached) * self.shape.seats, dtype=torch.long)
        free_seats = [count(place * self.shape.seats) for place in range(len(self.cached))]
        for slot, each in enumerate(self.running):
            if each:
                slot_S[seat := next(free_seats[each.place])] = slot
                tokens = request.tokens[each.index]
                rows.append((len(tokens), (tokens or request.prompts[each.index])[-1], each.index, seat))
            else:
                rows.append((0, 0, 0, 0))
        steps_B, latest_B, completion_B, seat_B = map(torch.tensor, zip(*rows, strict=True))
        tokens_BK: Tensor = latest_B[:, None].repeat(1, self.config.sampling_chunk_tokens)
        steps_B, tokens_BK, cached_P, assignment = self.backend.upload(
            (steps_B, tokens_BK, torch.tensor(self.cached), Assignment(completion_B, Seats(seat_B, slot_S)))
        )
        step = self.programs.step_program(SamplingFilters.of(self.config), self.filled)
        fixed = self.prompts.caches, self.wave._replace(cached_P=cached_P), assignment
        return self.decoder.repeated(step, (self.caches, SlotState(steps_B, tokens_BK, self.memory)), fixed)
