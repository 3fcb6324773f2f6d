"""Bucketing: the few sizes that lengths are rounded up to, so that few graphs are compiled."""

from collections.abc import Sequence
from typing import NamedTuple

SMALLEST = 16
QUERY_BLOCK = 256
FITTED_BLOCK = 128
MAX_BLOCKS_WITHOUT_HISTORY = 4  # Each adds operators to compile.


class RowShape(NamedTuple):
    """Every size that a packed row's graphs depend on."""

    tokens: int
    targets: int  # Completion tokens, which alone get logits
    block: int  # Queries that attend together
    history: int  # Keys that a block can see before itself. With 0 it sees all of them.

    @property
    def mean_keys(self) -> int:
        return self.block + (self.history or (self.tokens - self.block) // 2)


def round_up(length: int, sizes: Sequence[int] | None = None) -> int:
    """The smallest of `sizes` that holds `length`. By default 16, 32, 48, 64, 96, 128, 192 and so on."""
    if sizes is not None:
        return min(size for size in sizes if size >= length)
    power = power_of_two(max(length, SMALLEST))
    between = power * 3 // 4  # Steps of at most 1.5 keep padding under a third.
    return between if length <= between and between % SMALLEST == 0 else power


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def row_size(at_least: int) -> int:
    """Finer than the prompt buckets, since each of those takes only one row size."""
    step = 32 if at_least <= 768 else 128
    return -(-at_least // step) * step


def row_shape(tokens: int, targets: int, longest_sequence: int) -> RowShape:
    """A query sees only its prompt and its completion, so no block needs more history than one sequence."""
    block = max(size for size in range(1, QUERY_BLOCK + 1) if tokens % size == 0)
    is_few = tokens <= MAX_BLOCKS_WITHOUT_HISTORY * block
    if is_few and tokens <= 2 * longest_sequence + block:  # The mean block then has fewer keys than with a history.
        return RowShape(tokens, targets, block, history=0)
    if block < SMALLEST or tokens <= longest_sequence + QUERY_BLOCK:
        return RowShape(tokens, targets, block=tokens, history=0)
    return RowShape(tokens, targets, block, history=longest_sequence)


def fitted_shape(tokens: int, targets: int, longest_sequence: int) -> RowShape:
    """For a back end that takes any shape. Only a row that attends to histories is padded, to whole blocks."""
    if tokens <= max(2 * longest_sequence + FITTED_BLOCK, MAX_BLOCKS_WITHOUT_HISTORY * QUERY_BLOCK):
        return RowShape(tokens, targets, block=tokens, history=0)
    return RowShape(-(-tokens // FITTED_BLOCK) * FITTED_BLOCK, targets, FITTED_BLOCK, history=longest_sequence)
