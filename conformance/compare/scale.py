"""The size of an update in bf16 or TF32.

Rounding is noise in thousands of directions, and little of it lies along the update. So the update's factor, its
projection on the exact one, is known far better than any of its values.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..api.results import Finding
from .patterns import constant_factor
from .spread import Spread, root_mean_square

# A right trainer may round a factor that all tokens share, such as one over their number.
FLOORS = {"bf16": 2.0**-8, "tf32": 2.0**-11}
DEVIATIONS = 4  # Of the factors of the oracle's roundings
# Those are few, and may agree by luck. So the bound is at least this much of one step's gap.
LEAST_OF_MODEL, LEAST_OF_TENSOR = 0.35, 1.0
LEFT_BY_A_FACTOR = 2  # In gaps, for a factor to be called the cause

Updates = Callable[[int], Mapping[str, Tensor]]


@dataclass(eq=False)
class Part:
    """One tensor's update in one step."""

    index: int
    name: str
    exact: Tensor
    gap: float  # This and `flips` are fractions of the exact update.
    flips: float
    coherence: float
    rounded: list[float]  # The factor of each rounding
    floor: float

    @property
    def weight(self) -> float:
        return 1 / (self.gap**2 + self.flips**2 + self.floor**2)


@dataclass
class Pool:
    """Parts that are given one factor. The less rounding does to a part, the more it counts."""

    what: str
    parts: list[Part]
    least: float

    def mean(self, values: Iterable[float]) -> float:
        weighted = sum(part.weight * value for part, value in zip(self.parts, values, strict=True))
        return weighted / sum(part.weight for part in self.parts)

    def factor(self, factors: Mapping[Part, float]) -> float:
        return self.mean(factors[part] for part in self.parts)

    def finding(self, factors: Mapping[Part, float]) -> Finding:
        roundings = zip(*(part.rounded for part in self.parts), strict=True)
        deviation = root_mean_square([self.mean(each) - 1 for each in roundings])
        steps = len({part.index for part in self.parts})
        least = self.least * self.mean(part.gap * part.coherence for part in self.parts) / math.sqrt(steps)
        bound = self.parts[0].floor + self.mean(part.flips for part in self.parts) + max(DEVIATIONS * deviation, least)
        factor = self.factor(factors)
        return Finding("update", abs(factor - 1), bound, f"The {self.what} is {factor:.4g} times the right size.")


@dataclass
class Scale:
    parts: list[Part]
    options: Mapping[str, Any]

    @classmethod
    def of(cls, spread: Spread, options: Mapping[str, Any]) -> "Scale":
        parts = []
        for index in range(len(spread.exact.steps)):
            coherence = spread.coherence(index)
            for name, exact in spread.update(spread.exact, index).items():
                if size := exact.norm().item():
                    update = spread.update_of(index, name)
                    gap, flips = max(spread.gap(update) / size, spread.least_gap), spread.flips(update) / size
                    rounded = [factor_of(update(each), exact) for each in spread.roundings]
                    parts.append(Part(index, name, exact, gap, flips, coherence, rounded, FLOORS[spread.precision]))
        return cls([part for part in parts if part.weight > 0], options)

    def findings(self, update: Updates, steps: int) -> list[Finding]:
        """First comes the one whose factor explains the rest, or else the worst."""
        updates = [update(index) for index in range(steps if self.parts else 0)]
        found = {
            part: given
            for part in self.parts
            if part.index < steps and (given := updates[part.index].get(part.name)) is not None
            if given.shape == part.exact.shape
        }
        factors = {part: factor_of(given, part.exact) for part, given in found.items()}
        pools = list(pools_of(list(found)))
        findings = [pool.finding(factors) for pool in pools]
        for pool, finding in zip(pools, findings, strict=True):
            if finding.fails and explains(pool, pools, found, factors):
                factor = constant_factor(pool.factor(factors), self.options, within=finding.bound or 0)
                finding.cause = factor if pool is pools[0] else f"{factor} It is only in the {pool.what}."
                break
        return sorted(findings, key=lambda finding: (not finding.cause, -finding.excess))


def pools_of(parts: list[Part]) -> Iterator[Pool]:
    if parts:
        yield Pool("run's update", parts, LEAST_OF_MODEL)
    for index in dict.fromkeys(part.index for part in parts):
        yield Pool(f"update of step {index + 1}", [part for part in parts if part.index == index], LEAST_OF_MODEL)
    for name in dict.fromkeys(part.name for part in parts):
        yield Pool(f"update of {name}", [part for part in parts if part.name == name], LEAST_OF_TENSOR)


def explains(pool: Pool, pools: list[Pool], found: Mapping[Part, Tensor], factors: Mapping[Part, float]) -> bool:
    """Whether rounding is all that is left, once the pool's factor is taken out."""
    if not (factor := pool.factor(factors)):
        return False
    left = pool.mean(((found[part] / factor - part.exact).norm() / part.exact.norm()).item() for part in pool.parts)
    corrected = {**factors, **{part: factors[part] / factor for part in pool.parts}}
    is_noise = left <= LEFT_BY_A_FACTOR * pool.mean(part.gap + part.flips for part in pool.parts)
    return is_noise and not any(each.finding(corrected).fails for each in pools)


def factor_of(found: Tensor, exact: Tensor) -> float:
    return ((found * exact).sum() / exact.square().sum()).item()
