"""Rewards, as functions of a completion's text and of its row's `key` column."""

import zlib
from collections.abc import Callable


def noise(*parts: object) -> float:
    return zlib.crc32(repr(parts).encode()) / 2**32


REWARDS: dict[str, Callable[[str, int], float | None]] = {
    # Groups differ in both mean and spread, so statistics taken over the wrong completions show.
    "spread": lambda text, key: key % 3 + (1 + key % 4) * noise(text, key),
    "brevity": lambda text, key: 1 - len(text.split()) / 8,
    "sometimes": lambda text, key: None if noise(text, "skip") < 0.4 else 2 * noise(text),
    "sometimes_zero": lambda text, key: 0 if noise(text, "skip") < 0.4 else 2 * noise(text),
    "flat_for_some": lambda text, key: 0.7 if key % 2 else noise(text, key),
    "nearly_flat": lambda text, key: 4e-4 * noise(text, key),
}
