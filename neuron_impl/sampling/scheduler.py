"""The host's side of sampling: it fits a request to the KV cache, in waves or by continuous batching."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice
from typing import TypeVar

import numpy as np
import torch

from ..options import NeuronOptions
from ..packing.buckets import round_up
from ..parallel.process_group import Ranks
from ..types import ModelFacts, SamplingFilters
from .cache_sizes import DEFAULT_CACHE_BYTES, PoolShape, cache_width, pool_shape, wave_shape
from .continuous import ContinuousBatch
from .decode import Decoder, Wave
from .request import Request, runs_of
from .slots import SlotPrograms
from .stops import StopStrings

T = TypeVar("T")
NO_STRINGS = StopStrings()


def completion_seed(seed: int, rollout: int, prompt: int, sample: int) -> int:
    """Keyed by what a completion is, and never by the wave or the device that samples it."""
    return int(np.random.SeedSequence([seed, rollout, prompt, sample]).generate_state(1, np.uint64)[0])


@dataclass
class LocalSampler:
    """Samples from the live weights, on the device."""

    programs: SlotPrograms
    ranks: Ranks
    facts: ModelFacts
    config: NeuronOptions
    stop_ids: Collection[int]
    prompts_per_call: int
    group_size: int
    default_cache_bytes: int = DEFAULT_CACHE_BYTES
    stop_strings: StopStrings = NO_STRINGS
    most_tokens: int | None = None  # If under max_completion_length, which still gives the shapes

    @property
    def decoder(self) -> Decoder:
        return self.programs.decoder

    def sizes_for(self, longest_prompt: int) -> tuple[int, tuple[int, int, int, int, int]]:
        """The width of the prompts, and the arguments of `wave_shape`."""
        length = self.config.max_completion_length
        width = round_up(longest_prompt, self.config.prompt_buckets)
        if self.facts.position_limit and not self.facts.packed:
            width = min(width, self.facts.position_limit - length + 1)
        cache_tokens = (self.config.max_cache_bytes or self.default_cache_bytes) // (
            self.facts.own_cache_bytes or self.facts.bytes_per_token
        )
        shared, per_completion = (cache_width(width), length) if self.facts.packed else (0, width + length)
        per_completion += -(-self.facts.state_bytes // self.facts.bytes_per_token)
        return width, (self.prompts_per_call, self.group_size, shared, per_completion, cache_tokens)

    def shape_for(self, longest_prompt: int) -> tuple[int, int, int]:
        """The width of a wave's prompts, their number, and the completions of each."""
        width, sizes = self.sizes_for(longest_prompt)
        return width, *wave_shape(*sizes)

    def pool_for(self, longest_prompt: int) -> PoolShape | None:
        """None if waves are taken. Where one wave of static shapes holds all, no slot could take another completion."""
        width, sizes = self.sizes_for(longest_prompt)
        needs_slots = self.decoder.backend.takes_any_shape or wave_shape(*sizes) != sizes[:2]
        if not (needs_slots and self.facts.packed) or self.ranks.topology.is_spmd:
            return None
        prompts, slots = pool_shape(*sizes)
        return PoolShape(width, prompts, self.group_size, slots)

    def for_request(self, prompt_ids: list[list[int]]) -> "LocalSampler":
        if sum(1 for _ in groupby(prompt_ids)) <= self.prompts_per_call:
            return self
        # As when each environment has its own prompt
        return replace(self, prompts_per_call=self.prompts_per_call * self.group_size, group_size=1)

    def warm_up(self, prompt_length: int) -> None:
        """Sample one token for made-up prompts, which meets every graph of sampling and all of its memory."""
        with self.decoder.sampling(self.facts.packed):
            if shape := self.pool_for(prompt_length):
                prompts = [[n % 2] * prompt_length for n in range(shape.prompts) for _ in range(shape.seats)]
                self.batch(self.request(prompts), [0] * len(prompts), shape).warm_up()
            else:
                width, count, per_prompt = self.shape_for(prompt_length)
                next(self.steps([[0] * prompt_length] * count, width, [0] * (count * per_prompt)))

    def __call__(self, prompt_ids: list[list[int]], seeds: list[int]) -> list[list[int]]:
        request, sampler = self.request(prompt_ids), self.for_request(prompt_ids)
        if shape := sampler.pool_for(max(map(len, prompt_ids))):
            with self.decoder.sampling():
                for _ in sampler.batch(request, seeds, shape).chunks():
                    self.ranks.give_up_if_failed()
        else:
            for prompts, width, indices in self.waves(prompt_ids):
                with self.decoder.sampling(self.facts.packed):
                    self.sample_wave(prompts, width, indices, seeds, request)
        return request.tokens

    def request(self, prompt_ids: list[list[int]]) -> Request:
        length = self.most_tokens or self.config.max_completion_length
        return Request(prompt_ids, self.config, length, self.stop_ids, self.stop_strings)

    def batch(self, request: Request, seeds: list[int], shape: PoolShape) -> ContinuousBatch:
        wave = self.begin(request.prompts[:1], filled(seeds, self.prompts_per_call * self.group_size))
        return ContinuousBatch(self.programs, request, shape, wave, self.facts.vocabulary)

    def waves(self, prompt_ids: list[list[int]]) -> Iterator[tuple[list[list[int]], int, list[int]]]:
        """The prompts of each, their width, and the place in the request of each completion."""
        width, prompts, per_prompt = self.for_request(prompt_ids).shape_for(max(map(len, prompt_ids)))
        runs = runs_of(prompt_ids, per_prompt)
        for start in range(0, len(runs), prompts):
            # A short wave is filled with repeats, which sample the same tokens and so stop at the same step.
            wave = [filled(run, per_prompt) for run in filled(runs[start : start + prompts], prompts)]
            yield [prompt_ids[run[0]] for run in wave], width, [index for run in wave for index in run]

    def begin(self, prompts: list[list[int]], seeds: list[int]) -> Wave:
        config = self.config
        shape = config.max_completion_length, 2
        uniforms_BC2 = np.stack([np.random.default_rng(seed).random(shape, np.float32) for seed in seeds])
        return self.decoder.begin(
            prompts, torch.from_numpy(uniforms_BC2), config.temperature, config.repetition_penalty
        )

    def steps(self, prompts: list[list[int]], width: int, seeds: list[int]) -> Iterator[torch.Tensor]:
        wave = self.begin(prompts, seeds)
        return self.decoder.decode(prompts, width, wave, SamplingFilters.of(self.config), self.facts)

    def sample_wave(
        self, prompts: list[list[int]], width: int, indices: list[int], seeds: list[int], request: Request
    ) -> None:
        steps, read = self.steps(prompts, width, [seeds[n] for n in indices]), 0
        running = {index: row for row, index in enumerate(indices)}
        for count, tokens_BC in enumerate(islice(steps, request.length), 1):
            if count % self.config.sampling_chunk_tokens == 0 or count == request.length:
                self.ranks.give_up_if_failed()
                new, read = self.decoder.backend.download(tokens_BC)[:, read:count].tolist(), count
                if not (running := {n: row for n, row in running.items() if not request.add(n, new[row])}):
                    break


def filled(items: Sequence[T], size: int) -> list[T]:
    return [*items, *[items[-1]] * (size - len(items))]
