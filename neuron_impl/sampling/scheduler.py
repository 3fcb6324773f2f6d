"""The host's side of sampling: it cuts a request into waves that fit the KV cache, and says when to stop."""

import math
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
from .decode import Decoder, cache_width
from .stops import StopStrings, end_of

T = TypeVar("T")
NO_STRINGS = StopStrings()

DEFAULT_CACHE_BYTES = 2 << 30
# The rest is for the logits, and for the prefill, which holds the prompts' keys and values twice for a moment.
CACHE_SHARE = 0.4


def cache_bytes_in(free_bytes: int | None) -> int:
    """A power of two, so that a run has the same waves and graphs whatever little else is on the device."""
    return (
        DEFAULT_CACHE_BYTES
        if free_bytes is None
        else 1 << max(int(CACHE_SHARE * max(free_bytes, 0)).bit_length() - 1, 0)
    )


def completion_seed(seed: int, rollout: int, prompt: int, sample: int) -> int:
    """Keyed by what a completion is, and never by the wave or the device that samples it."""
    return int(np.random.SeedSequence([seed, rollout, prompt, sample]).generate_state(1, np.uint64)[0])


def even_chunk(count: int, most: int) -> int:
    """The smallest size that cuts `count` into as few chunks as `most` does."""
    chunks = -(-count // max(most, 1))
    return -(-count // chunks)


def prompt_runs(completions: int, group_size: int, dp_size: int) -> tuple[int, int]:
    """The count and size of a data-parallel rank's runs of one prompt. Its shard may begin and end inside a group."""
    shard_size = -(-completions // dp_size)
    size = math.gcd(shard_size, group_size)
    return shard_size // size, size


def wave_shape(prompts: int, group_size: int, width: int, length: int, cache_tokens: int) -> tuple[int, int]:
    """The prompts in a wave, and the completions of each. The least is one of one, whatever the budget."""
    per_prompt = even_chunk(group_size, (cache_tokens - width) // length)
    return even_chunk(prompts, cache_tokens // (width + per_prompt * length)), per_prompt


@dataclass
class LocalSampler:
    """Samples from the live weights, on the device."""

    decoder: Decoder
    ranks: Ranks
    facts: ModelFacts
    config: NeuronOptions
    stop_ids: Collection[int]
    prompts_per_call: int
    group_size: int
    default_cache_bytes: int = DEFAULT_CACHE_BYTES
    stop_strings: StopStrings = NO_STRINGS
    most_tokens: int | None = None  # If under max_completion_length, which still gives the shapes

    def shape_for(self, longest_prompt: int) -> tuple[int, int, int]:
        """The width of a wave's prompts, their number, and the completions of each."""
        length = self.config.max_completion_length
        width = round_up(longest_prompt, self.config.prompt_buckets)
        if self.facts.position_limit and not self.facts.packed:
            width = min(width, self.facts.position_limit - length + 1)
        cache_tokens = (self.config.max_cache_bytes or self.default_cache_bytes) // (
            self.facts.own_cache_bytes or self.facts.bytes_per_token
        )
        shared, per_completion = (cache_width(width), length) if self.facts.packed else (0, width + length)
        per_completion += -(-self.facts.state_bytes // self.facts.bytes_per_token)
        return width, *wave_shape(self.prompts_per_call, self.group_size, shared, per_completion, cache_tokens)

    def warm_up(self, prompt_length: int) -> None:
        """Sample one token for made-up prompts, which meets every graph of a wave and all of its memory."""
        width, prompts, per_prompt = self.shape_for(prompt_length)
        next(self.steps([[0] * prompt_length] * prompts, width, [0] * (prompts * per_prompt)))

    def __call__(self, prompt_ids: list[list[int]], seeds: list[int]) -> list[list[int]]:
        completions: dict[int, list[int]] = {}
        for prompts, width, indices in self.waves(prompt_ids):
            completions.update(zip(indices, self.sample_wave(prompts, width, indices, seeds), strict=True))
        return [completions[index] for index in range(len(prompt_ids))]

    def waves(self, prompt_ids: list[list[int]]) -> Iterator[tuple[list[list[int]], int, list[int]]]:
        """The prompts of each, their width, and the place in the request of each completion."""
        sampler, completions = self, self.prompts_per_call * self.group_size
        if sum(1 for _ in groupby(prompt_ids)) > self.prompts_per_call:  # As when each environment has its own prompt
            sampler = replace(self, prompts_per_call=completions, group_size=1)
        width, prompts, per_prompt = sampler.shape_for(max(map(len, prompt_ids)))
        runs: list[list[int]] = []
        for index, prompt in enumerate(prompt_ids):
            if not runs or len(runs[-1]) == per_prompt or prompt != prompt_ids[index - 1]:
                runs.append([])
            runs[-1].append(index)
        for start in range(0, len(runs), prompts):
            # A short wave is filled with repeats, which sample the same tokens and so stop at the same step.
            wave = [filled(run, per_prompt) for run in filled(runs[start : start + prompts], prompts)]
            yield [prompt_ids[run[0]] for run in wave], width, [index for run in wave for index in run]

    def uniforms(self, seeds: list[int]) -> torch.Tensor:
        shape = self.config.max_completion_length, 2
        return torch.from_numpy(np.stack([np.random.default_rng(seed).random(shape, np.float32) for seed in seeds]))

    def steps(self, prompts: list[list[int]], width: int, seeds: list[int]) -> Iterator[torch.Tensor]:
        config = self.config
        wave = self.decoder.begin(prompts, self.uniforms(seeds), config.temperature, config.repetition_penalty)
        return self.decoder.decode(prompts, width, wave, SamplingFilters.of(config), self.facts)

    def sample_wave(
        self, prompts: list[list[int]], width: int, indices: list[int], seeds: list[int]
    ) -> list[list[int]]:
        length, completions = self.most_tokens or self.config.max_completion_length, list[list[int]]()
        for count, tokens_BC in enumerate(islice(self.steps(prompts, width, [seeds[n] for n in indices]), length), 1):
            if count % self.config.sampling_chunk_tokens == 0 or count == length:
                self.ranks.give_up_if_failed()
                completions = [tokens[:count] for tokens in self.read(tokens_BC, indices)]
                if all(end_of(tokens, self.stop_ids, self.stop_strings) for tokens in completions):
                    break
        return completions

    def read(self, tokens_BC: torch.Tensor, indices: list[int]) -> list[list[int]]:
        """`indices` are the rows' places in the request, for a subclass that ends completions itself."""
        return self.decoder.backend.download(tokens_BC).tolist()


def filled(items: Sequence[T], size: int) -> list[T]:
    return [*items, *[items[-1]] * (size - len(items))]
