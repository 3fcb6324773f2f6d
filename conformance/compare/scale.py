"""The size of an update in bf16.

Rounding is noise in thousands of directions, and little of it lies along the update. So the update's factor, its
projection on the exact one, is known far better than any of its values.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ..api.results import Finding
from .patterns import constant_factor
from .spread import Spread, root_mean_square

FLOOR = 2.0**-8  # A right trainer may round a factor that all tokens share, such as one over their number.
DEVIATIONS = 4  # Of the factors of the oracle's roundings
# Those are few, and may agree by luck. So the bound is at least this much of one step's gap.
LEAST_OF_MODEL, LEAST_OF_TENSOR = 0.35, 1.0
LEFT_BY_A_FACTOR = 2  # In gaps, for a factor to be called the cause

Updates = Callable[[int], Mapping[str, Tensor]]


class Part(NamedTuple):
    """One tensor's update in one step. The numbers are fractions of the exact update."""

    index: int
    name: str
    gap: float
    flips: float
    rounded: list[float]  # The factor of each rounding
    exact: Tensor

    @property
    def weight(self) -> float:
        return 1 / (self.gap**2 + self.flips**2 + FLOOR**2)


@dataclass
class Scale:
    parts: list[Part]
    options: Mapping[str, Any]

    @classmethod
    def of(cls, spread: Spread, options: Mapping[str, Any]) -> "Scale":
        parts = []
        for index in range(len(spread.exact.steps)):
            for name, exact in spread.exact.update(index).items():
                if size := exact.norm().item():
                    update = spread.update_of(index, name)
                    factors = [factor_of(update(each), exact) for each in spread.roundings]
                    parts.append(
                        Part(index, name, spread.gap(update) / size, spread.flips(update) / size, factors, exact)
                    )
        return cls([part for part in parts if part.weight > 0], options)

    def findings(self, update: Updates, steps: int) -> Iterator[Finding]:
        """Of the whole run, then of each step, and then of each tensor over all steps, the worst first."""
        updates = [update(index) for index in range(steps)]
        pairs = [
            (part, updates[part.index][part.name])
            for part in self.parts
            if part.index < steps and getattr(updates[part.index].get(part.name), "shape", None) == part.exact.shape
        ]
        if not pairs:
            return
        whole = self.measure("Over the run, the update", pairs, LEAST_OF_MODEL)
        by_step = [
            self.measure(
                f"Step {index + 1}: the update", [each for each in pairs if each[0].index == index], LEAST_OF_MODEL
            )
            for index in sorted({part.index for part, _ in pairs})
        ]
        by_tensor = [
            self.measure(
                f"Over the run, the update of {name}", [each for each in pairs if each[0].name == name], LEAST_OF_TENSOR
            )
            for name in dict.fromkeys(part.name for part, _ in pairs)
        ]
        findings = sorted([whole, *by_step, *by_tensor], key=lambda finding: -finding.excess)
        for finding in findings[1:]:
            finding.cause = ""
        yield from findings

    def measure(self, what: str, pairs: Sequence[tuple[Part, Tensor]], least: float) -> Finding:
        parts = [part for part, _ in pairs]

        def mean(values: Sequence[float]) -> float:
            weighted = sum(part.weight * value for part, value in zip(parts, values, strict=True))
            return weighted / sum(part.weight for part in parts)

        factor = mean([factor_of(found, part.exact) for part, found in pairs])
        deviation = root_mean_square([mean(each) - 1 for each in zip(*(part.rounded for part in parts), strict=True)])
        gap, flips = mean([part.gap for part in parts]), mean([part.flips for part in parts])
        steps = len({part.index for part in parts})
        bound = FLOOR + flips + max(DEVIATIONS * deviation, least * gap / math.sqrt(steps))
        finding = Finding("update", abs(factor - 1), bound, f"{what} is {factor:.4g} times the right size.")
        left = mean([((found - factor * part.exact).norm() / part.exact.norm()).item() for part, found in pairs])
        if finding.fails and left <= LEFT_BY_A_FACTOR * abs(factor) * (gap + flips):
            finding.cause = constant_factor(factor, self.options, within=bound)
        return finding


def factor_of(found: Tensor, exact: Tensor) -> float:
    return ((found * exact).sum() / exact.square().sum()).item()
