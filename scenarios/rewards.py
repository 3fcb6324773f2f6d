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
    # Of the first four groups, one has no reward and two have a single one.
    "seldom": lambda text, key: None if noise(text, "rare") < 0.7 else key + 9 * noise(text),
    "offset": lambda text, key: 100 + 2 * noise(text, key),
    "outlier": lambda text, key: 1000 if len(text.split()) == 4 else 0.35,
    "flat_for_some": lambda text, key: 0.7 if key % 2 else noise(text, key),
    "mostly_flat": lambda text, key: (0.1, 0.07, 0.09, 0.11, 0.12, 0.085)[key % 6] if key % 7 else noise(text),
    "right_or_wrong": lambda text, key: float(noise(text, key) < 0.45),
    "nearly_flat": lambda text, key: 4e-4 * noise(text, key),
}
