"""Comparing the trainer's values with the exact ones, within a few times what the run's own precision does to them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..api.results import Finding, Stage
from ..compare.patterns import FACTOR_FIT, NOT_FINITE, constant_factor
from ..compare.stages import FLOORS, GAPS_ALLOWED
from .ledger import TOO_COARSE

FLOOR = FLOORS["fp32"]
GAPS_OF_A_TENSOR = 8  # A real model has hundreds, and one of them is always unlucky.
GAPS_OF_A_FACTOR = 1.5  # Little of the rounding lies along the exact value.
COARSE = "Rounding or dropout moves it so far"
NAMEABLE = 0.05  # A factor that is known less well than this would fit some count by chance.


@dataclass
class Sums:
    """All that is compared of one tensor or of many, so that none need be held."""

    exact: float = 0.0  # These are sums of squares.
    found: float = 0.0
    error: float = 0.0
    gap: float = 0.0
    flips: float = 0.0  # Of what could fall on either side of a threshold
    along: float = 0.0  # Found times exact
    count: float = 0.0

    @classmethod
    def of(cls, found: Tensor, exact: Tensor, rounded: Tensor, flips: Tensor | None = None) -> "Sums":
        found, exact, rounded = (each.double() for each in (found, exact, rounded))
        squared = exact, found, found - exact, rounded - exact, torch.zeros(()) if flips is None else flips.double()
        sums = [each.square().sum().item() for each in squared] + [(found * exact).sum().item(), exact.numel()]
        return cls(*sums)

    @classmethod
    def total(cls, parts: Iterable["Sums"]) -> "Sums":
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))

    def relative(self, squares: float) -> float:
        return math.sqrt(squares / (self.exact or 1))

    def bound(self, gaps: float) -> float:
        return gaps * self.relative(self.gap) + self.relative(self.flips) + FLOOR

    @property
    def factor(self) -> float:
        return self.along / (self.exact or 1)

    def described(self) -> str:
        if not self.exact:
            return f"should be zero, and has a norm of {math.sqrt(self.found):.3g}"
        cosine = self.along / math.sqrt(self.exact * self.found) if self.found else 0
        return f"is {self.relative(self.found):.5g} times the right size, at a cosine of {cosine:.5g}"

    def cause(self, options: Mapping[str, Any]) -> str:
        if not math.isfinite(self.found):
            return NOT_FINITE
        if not self.exact or not self.found:
            return "Every value is zero." if self.exact else ""
        left = self.relative(max(self.found - self.along**2 / self.exact, 0)) / (abs(self.factor) or 1)
        noise = self.bound(GAPS_OF_A_FACTOR)
        if abs(self.factor - 1) <= noise or left > max(FACTOR_FIT * abs(self.factor - 1), self.bound(GAPS_ALLOWED)):
            return ""
        if noise > NAMEABLE:
            return f"A constant factor of about {self.factor:.2g}."
        return constant_factor(self.factor, options, within=noise if noise > 2e-3 else 0)


def whole_findings(stage: Stage, what: str, sums: Sums, options: Mapping[str, Any]) -> Iterator[Finding]:
    bound, cause = sums.bound(GAPS_ALLOWED), sums.cause(options)
    finding = Finding(stage, sums.relative(sums.error), bound, f"{what} {sums.described()}.", cause=cause)
    if bound > TOO_COARSE and sums.exact:
        error = f"an error under {bound:.0%}" if bound < 2 else "almost any error"
        finding.not_checked = {stage: f"{COARSE} that {error} may pass."}
    yield finding


def tensor_findings(
    stage: Stage, what: str, by_name: Mapping[str, Sums], options: Mapping[str, Any]
) -> Iterator[Finding]:
    """The whole, its size, and then each tensor."""
    whole = Sums.total(by_name.values())
    each = {name: of_tensor(stage, f"{what} of {name}", sums, whole, options) for name, sums in by_name.items()}
    wrong = sorted((finding for finding in each.values() if finding.fails), key=lambda finding: -finding.excess)
    findings = list(whole_findings(stage, what, whole, options))
    if whole.exact:
        message = f"{what} is {whole.factor:.5g} times the right size."
        findings.append(
            Finding(stage, abs(whole.factor - 1), whole.bound(GAPS_OF_A_FACTOR), message, cause=findings[0].cause)
        )
    for finding in [*findings, *wrong[:1]]:
        finding.message += f" {len(wrong)} of {len(each)} tensors differ." * bool(wrong)
    few_differ = 0 < len(wrong) < len(each) / 2 and not findings[0].cause
    yield from [*wrong[:1], *findings] if few_differ else [*findings, *wrong[:1]]
    yield from each.values()


def of_tensor(stage: Stage, what: str, sums: Sums, whole: Sums, options: Mapping[str, Any]) -> Finding:
    """A small tensor's gap may be near zero by luck, so it counts as at least what the whole's would give it."""
    by_size, by_count = whole.gap * sums.exact / (whole.exact or 1), whole.gap * sums.count / whole.count / 100
    flips = max(sums.flips, whole.flips * sums.exact / (whole.exact or 1))
    bound = GAPS_OF_A_TENSOR * sums.relative(max(sums.gap, by_size, by_count)) + 2 * sums.relative(flips) + FLOOR
    return Finding(stage, sums.relative(sums.error), bound, f"{what} {sums.described()}.", cause=sums.cause(options))


def number_finding(
    stage: Stage, name: str, found: float, exact: float, gap: float, options: Mapping[str, Any]
) -> Finding:
    bound = GAPS_ALLOWED * gap + FLOOR * max(abs(exact), 1)
    named = constant_factor(found / exact, options) if exact and math.isfinite(found) else ""
    cause = named if "which here is" in named else ""
    return Finding(stage, abs(found - exact), bound, f"{name} is {found:.7g}, and should be {exact:.7g}.", cause=cause)


def mean_gap(exact: Sequence[Tensor], rounded: Sequence[Tensor]) -> float:
    """Of values whose mean is logged. Their errors may cancel in one run and not in another, so none is let cancel."""
    return fmean((one - other).abs().mean().nan_to_num().item() for one, other in zip(exact, rounded, strict=True))
