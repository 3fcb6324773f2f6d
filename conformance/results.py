"""The outcome of a scenario."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Result:
    scenario: str
    status: str  # pass, fail, known, unsupported or error
    stage: str | None = None  # The first that differs, or on a pass the one closest to its bound
    error: float | None = None
    bound: float | None = None
    message: str = ""
    seconds: float = 0.0
    details: dict[str, Any] = field(default_factory=dict)


@dataclass
class Finding:
    """One comparison."""

    stage: str
    error: float | None
    bound: float | None
    message: str
    details: dict[str, Any] = field(default_factory=dict)

    @property
    def excess(self) -> float:
        """The error over the bound. Above 1 is a failure, and so is NaN, or a difference with no size."""
        if self.error is None or self.bound is None or self.error != self.error:
            return float("inf")
        return self.error / self.bound if self.bound else float("inf") if self.error else 0.0


class Mismatch(Exception):
    """The subject did something wrong that has no size."""

    def __init__(self, stage: str, message: str) -> None:
        super().__init__(message)
        self.stage = stage


class ScenarioError(Exception):
    """The scenario cannot judge anyone, whatever the subject did."""


class CannotRun(Exception):
    """The check cannot start."""
