"""Choosing tokens by their entropy, and steering the entropy bonus.

A micro-batch may span rows, so its quantile is taken on the host, from a pass that only scores. No graph holds a sort.
"""

import math
from dataclasses import dataclass
from itertools import compress
from typing import Any

from ..rollout.generate import Sample


def choose_tokens(samples: list[Sample], entropies: list[list[float]], share: float) -> None:
    """Mark the `share` of a micro-batch's tokens that have the highest entropy."""
    pairs = list(zip(samples, entropies, strict=True))
    rising = sorted(value for sample, values in pairs for value in compress(values, sample.counted))
    # A quantile that lies between two values lets through what the higher one does.
    threshold = rising[math.ceil((1 - share) * (len(rising) - 1))] if rising else math.inf
    for sample, values in pairs:
        sample.chosen = [value >= threshold for value in values]


def share_bonus(samples: list[Sample], micro_batches: int) -> None:
    """The bonus is a mean over a micro-batch's chosen tokens, whatever the loss type."""
    tokens = sum(sum(sample.in_bonus) for sample in samples)
    for sample in samples:
        sample.bonus_weight = 1 / (max(tokens, 1) * micro_batches)


@dataclass
class EntropyControl:
    adapted: float
    below_target: bool = False

    def coefficient(self, config: Any) -> float:
        return self.adapted if config.use_adaptive_entropy else config.entropy_coef

    def applied(self, config: Any) -> float:
        return self.coefficient(config) if self.below_target or not config.use_adaptive_entropy else 0.0

    def observe(self, entropy: float, config: Any) -> None:
        self.below_target = entropy <= config.entropy_target
        if self.below_target:
            self.adapted = min(self.adapted + config.entropy_coef_delta, config.entropy_coef_max)
        else:
            self.adapted = max(self.adapted - config.entropy_coef_delta, config.entropy_coef_min)
