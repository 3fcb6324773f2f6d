"""Choosing tokens by their entropy, and steering the entropy bonus.

A micro-batch may span rows, so its quantile is taken on the host, from a pass that only scores. No graph holds a sort.
"""

import math
from dataclasses import dataclass
from itertools import compress

from ..options import NeuronOptions
from ..types import Trajectory

# Completions that begin alike have equal entropies there, but for how each place in a row rounds.
TIE = 4 * 2.0**-23


def set_entropy_mask(trajectories: list[Trajectory], entropies: list[list[float]], fraction: float) -> None:
    """Set the entropy mask to the `fraction` of a micro-batch's tokens that have the highest entropy."""
    pairs = list(zip(trajectories, entropies, strict=True))
    rising = sorted(value for trajectory, values in pairs for value in compress(values, trajectory.counted))
    # A quantile that lies between two values lets through what the higher one does.
    threshold = rising[math.ceil((1 - fraction) * (len(rising) - 1))] if rising else math.inf
    for trajectory, values in pairs:
        trajectory.chosen = [value >= threshold * (1 - TIE) for value in values]


def set_bonus_weights(trajectories: list[Trajectory], micro_batches: int) -> None:
    """The bonus is a mean over a micro-batch's chosen tokens, whatever the loss type."""
    tokens = sum(sum(trajectory.in_bonus) for trajectory in trajectories)
    for trajectory in trajectories:
        trajectory.bonus_weight = 1 / (max(tokens, 1) * micro_batches)


@dataclass
class EntropyControl:
    """The coefficient of the entropy bonus, which may adapt to keep the entropy at a target."""

    adapted: float
    below_target: bool = False

    def coefficient(self, config: NeuronOptions) -> float:
        return self.adapted if config.use_adaptive_entropy else config.entropy_coef

    def applied(self, config: NeuronOptions) -> float:
        return self.coefficient(config) if self.below_target or not config.use_adaptive_entropy else 0.0

    def observe(self, entropy: float, config: NeuronOptions) -> None:
        self.below_target = entropy <= config.entropy_target
        if self.below_target:
            self.adapted = min(self.adapted + config.entropy_coef_delta, config.entropy_coef_max)
        else:
            self.adapted = max(self.adapted - config.entropy_coef_delta, config.entropy_coef_min)
