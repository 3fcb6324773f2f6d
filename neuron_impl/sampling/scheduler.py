"""The host's side of sampling: it cuts a request into waves that fit the KV cache, and says when to stop."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from ..options import NeuronOptions
from ..packing.buckets import round_up
from ..parallel.process_group import Ranks
from ..types import ModelFacts, SamplingFilters
from .decode import Decoder, cache_width

T = TypeVar("T")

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

    def shape_for(self, longest_prompt: int) -> tuple[int, int, int]:
        """The width of a wave's prompts, their number, and the completions of each."""
        length = self.config.max_completion_length
        width = round_up(longest_prompt, self.config.prompt_buckets)
        if self.facts.position_limit and not self.facts.packed:
            width = min(width, self.facts.position_limit - length + 1)
        cache_tokens = (self.config.max_cache_bytes or self.default_cache_bytes) // self.facts.bytes_per_token
        shared, per_completion = (cache_width(width), length) if self.facts.packed else (0, width + length)
        return width, *wave_shape(self.prompts_per_call, self.group_size, shared, per_completion, cache_tokens)

    def warm_up(self, prompt_length: int) -> None:
        """Sample one token for made-up prompts, which meets every graph of a wave and all of its memory."""
        width, prompts, per_prompt = self.shape_for(prompt_length)
        uniforms_BC2 = torch.zeros(prompts * per_prompt, self.config.max_completion_length, 2)
        next(
            self.decoder.decode(
                [[0] * prompt_length] * prompts, width, uniforms_BC2, 1.0, SamplingFilters.of(self.config)
            )
        )

    def __call__(self, prompt_ids: list[list[int]], seeds: list[int]) -> list[list[int]]:
        width, prompts, per_prompt = self.shape_for(max(map(len, prompt_ids)))
        runs: list[list[int]] = []
        for index, prompt in enumerate(prompt_ids):
            if not runs or len(runs[-1]) == per_prompt or prompt != prompt_ids[index - 1]:
                runs.append([])
            runs[-1].append(index)

        completions: dict[int, list[int]] = {}
        for start in range(0, len(runs), prompts):
            # A short wave is filled with repeats, which sample the same tokens and so stop at the same step.
            wave = [filled(run, per_prompt) for run in filled(runs[start : start + prompts], prompts)]
            indices = [index for run in wave for index in run]
            tokens = self.sample_wave([prompt_ids[run[0]] for run in wave], width, indices, seeds)
            completions.update(zip(indices, tokens, strict=True))
        return [completions[index] for index in range(len(prompt_ids))]

    def sample_wave(
        self, prompts: list[list[int]], width: int, indices: list[int], seeds: list[int]
    ) -> list[list[int]]:
        length = self.config.max_completion_length
        uniforms_BC2 = np.stack([np.random.default_rng(seeds[n]).random((length, 2), np.float32) for n in indices])
        filters = SamplingFilters.of(self.config)
        steps = self.decoder.decode(prompts, width, torch.from_numpy(uniforms_BC2), self.config.temperature, filters)
        completions: list[list[int]] = []
        for count, tokens_BC in enumerate(steps, 1):
            if count % self.config.sampling_chunk_tokens == 0 or count == length:
                self.ranks.give_up_if_failed()
                completions = [tokens[:count] for tokens in self.read(tokens_BC, indices)]
                if all(any(token in self.stop_ids for token in tokens) for tokens in completions):
                    break
        return completions

    def read(self, tokens_BC: torch.Tensor, indices: list[int]) -> list[list[int]]:
        """`indices` are the rows' places in the request, for a subclass that ends completions itself."""
        return self.decoder.backend.download(tokens_BC).tolist()


def filled(items: Sequence[T], size: int) -> list[T]:
    return [*items, *[items[-1]] * (size - len(items))]
