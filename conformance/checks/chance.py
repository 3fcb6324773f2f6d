"""What a generated case may have by chance, and makes right trainers differ."""

import torch

from scenarios.kinds import Run

from ..api.declaration import Declaration
from ..api.results import Finding
from ..compare.controls import jump_within
from ..compare.spread import Spread
from ..compare.stages import Comparison, flattened
from ..fixtures.observation import Observation
from ..oracle.trainer import NEAR, TIED_ENTROPIES

BY_TENSOR = ("gradient", "update")


def is_still(observation: Observation) -> bool:
    """Whether no step moves the weights by more than fp32 rounds them."""
    updates = [observation.update(index) for index in range(len(observation.steps))]
    size = flattened(observation.start[name] for name in updates[0]).norm()
    return all(flattened(update.values()).norm() <= torch.finfo(torch.float32).eps * size for update in updates)


def meets_a_threshold(
    failure: Finding, run: Run, declaration: Declaration, comparison: Comparison, found: Observation
) -> bool:
    """Whether a nudge makes the oracle's own update jump, by something like as much as the subject's is off."""
    if failure.stage not in ("loss", *BY_TENSOR, "metrics") or comparison.precision != "fp32":
        return False
    if any(step.log.get(TIED_ENTROPIES) for step in comparison.exact.steps):
        return True
    excess = comparison.excess(found.update, len(found.steps))
    if excess <= 1:
        return rounding_has_jumped(comparison.spread)
    return failure.stage != "metrics" and excess < 10 * jump_within(NEAR, run, declaration, comparison, found)


def rounding_has_jumped(spread: Spread) -> bool:
    """Whether the oracle's own run in fp32 crosses one. The update's bound then allows for that, and no other does."""

    def gap(index: int) -> float:
        def update(observation: Observation) -> torch.Tensor:
            return flattened(spread.update(observation, index).values())

        return spread.gap(update) / size if (size := update(spread.exact).norm().item()) else 0

    gaps = list(filter(None, map(gap, range(len(spread.exact.steps)))))
    return bool(gaps) and max(gaps) > max(100 * min(gaps), 1e-3)


def has_zero_advantage(exact: Observation) -> bool:
    """In another trainer it is what rounding leaves, of either sign."""
    advantages = [sample.advantage for step in exact.steps for sample in step.samples or ()]
    return any(isinstance(each, float) and abs(each) < 1e-6 for each in advantages)
