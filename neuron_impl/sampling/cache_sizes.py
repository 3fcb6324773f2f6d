"""How many prompts and completions a KV cache holds."""

import math
from typing import NamedTuple

from ..packing.buckets import power_of_two

SMALLEST_PROMPT_CACHE = 128
DEFAULT_CACHE_BYTES = 2 << 30
# The rest is for the logits, and for the prefill, which holds the prompts' keys and values twice for a moment.
CACHE_SHARE = 0.4
COPY_SHARE = 0.25
# A prompt stays in the cache for its longest completion, which may be this many times as long as the mean.
LONGEST_TO_MEAN = 4
LEAST_SHARE_OF_SLOTS = 0.75  # That is kept, when slots are given up to make room for those prompts


class PoolShape(NamedTuple):
    width: int  # Of the prompts
    prompts: int
    seats: int  # The most slots that attend to one prompt
    slots: int


def cache_bytes_in(free_bytes: int | None) -> int:
    """A power of two, so that a run has the same shapes and graphs whatever little else is on the device."""
    return (
        DEFAULT_CACHE_BYTES
        if free_bytes is None
        else 1 << max(int(CACHE_SHARE * max(free_bytes, 0)).bit_length() - 1, 0)
    )


def copy_bytes_in(free_bytes: int | None, max_cache_bytes: int | None) -> int:
    """The most for a copy of the weights that is prepared for decoding."""
    if free_bytes is None:
        return max_cache_bytes or DEFAULT_CACHE_BYTES
    return min(int(COPY_SHARE * free_bytes), max_cache_bytes or free_bytes)


def cache_width(prompt_width: int) -> int:
    """Coarser than the prompt buckets, so that they share the graph that decodes."""
    return power_of_two(max(prompt_width, SMALLEST_PROMPT_CACHE))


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


def pool_shape(prompts: int, group_size: int, width: int, length: int, cache_tokens: int) -> tuple[int, int]:
    """The prompts and the slots of continuous batching. The least is one of each, whatever the budget."""

    def most_slots(longest_to_mean: int) -> int:
        fitting = (
            n
            for n in range(prompts * group_size, 0, -1)
            if wanted(n, longest_to_mean) * width + n * length <= cache_tokens
        )
        return next(fitting, 1)

    def wanted(slots: int, longest_to_mean: int) -> int:
        return min(prompts, slots, math.ceil(longest_to_mean * slots / group_size))

    def with_room(slots: int) -> int:
        return max(min(wanted(slots, LONGEST_TO_MEAN), (cache_tokens - slots * length) // width), 1)

    most = most_slots(1)
    slots = max(most_slots(LONGEST_TO_MEAN), math.ceil(LEAST_SHARE_OF_SLOTS * most))
    slots = slots if with_room(slots) > with_room(most) else most
    return with_room(slots), slots
