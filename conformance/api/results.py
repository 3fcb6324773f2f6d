"""The outcome of a scenario."""

from dataclasses import dataclass, field
from traceback import TracebackException
from typing import Any, Literal, get_args

from .job import Unsupported
from .text import LONGEST_MESSAGE, shortened, storable

ScenarioStage = Literal[
    "run", "masks", "rewards", "advantages", "log-probs", "loss", "gradient", "update", "metrics", "saved", "memory",
    "gathers", "sampling", "compiles", "fallbacks", "reads", "padding", "rules", "ahead of time", "sync", "recovery",
    "refusal", "order", "evaluation",
]  # fmt: skip
STAGES = get_args(ScenarioStage)
Stage = Literal[ScenarioStage, "prompts", "optimizer state"]  # An audit tells these apart too.
DEATH, HANG = "the end of its process", "the time limit"
NOT_RUN = "The check stopped before this ran."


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
    cause: str = ""  # The likely one, where the difference has a pattern
    rerun: str = ""  # The command that runs this scenario alone, unless it passed
    not_checked: dict[str, str] = field(default_factory=dict)  # By stage, why this run could not have failed there
    remedy: str = ""  # What would get it checked, if it is unsupported or has passed in part

    def __post_init__(self) -> None:
        self.message, self.cause, self.details = storable((self.message, self.cause, self.details))
        self.not_checked, self.remedy = storable((self.not_checked, self.remedy))

    @property
    def has_run(self) -> bool:
        # Released reports may have a note on known failures after it.
        return not (self.status == "error" and str(self.message).startswith(NOT_RUN))


@dataclass
class Finding:
    """One comparison."""

    stage: Stage
    error: float | None
    bound: float | None
    message: str
    details: dict[str, Any] = field(default_factory=dict)
    cause: str = ""
    is_diagnostic: bool = False  # It only locates a fault in the update, and is not one by itself.
    not_checked: dict[str, str] = field(default_factory=dict)  # By stage, why this run could not have failed there

    @property
    def excess(self) -> float:
        """The error over the bound. Above 1 is a failure, and so is NaN, or a difference with no size."""
        if self.error is None or self.bound is None or self.error != self.error:
            return float("inf")
        return self.error / self.bound if self.bound else float("inf") if self.error else 0.0

    @property
    def fails(self) -> bool:
        return self.excess > 1


@dataclass
class Change:
    """Something that has moved since a baseline."""

    scenario: str  # Or "check", "device", "versions" or "declared"
    stage: str | None
    text: str
    fails: bool = False


class NotChecked(Unsupported):
    """The suite cannot judge this subject here. `remedy` is an order, such as "run on XLA"."""

    def __init__(self, message: str, remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.remedy)


class TooCoarse(NotChecked):
    """The scenario's point is lost in the rounding of bf16 or TF32, whatever the subject is."""

    def __init__(self, message: str, remedy: str = "check in fp32") -> None:
        super().__init__(message, remedy)


class NotOnThisMachine(NotChecked):
    """The scenario needs a number of accelerators, or a server, that cannot be had here, whatever the subject is."""


class Mismatch(Exception):
    """The subject did something wrong that no error or bound measures."""

    def __init__(self, stage: Stage, message: str, cause: str = "") -> None:
        super().__init__(message)
        self.stage, self.cause = stage, cause

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.stage, str(self), self.cause)


class Crash(Exception):
    """The subject raised, or its process ended."""

    def __init__(self, message: str, traceback: str, ended_by: str) -> None:
        super().__init__(message)
        # The exception's class, or DEATH. A baseline compares this, as the message may differ in every run.
        self.traceback, self.ended_by = traceback, ended_by

    @classmethod
    def of(cls, error: BaseException) -> "Crash":
        name, trace = type(error).__name__, TracebackException.from_exception(error)  # Its `str` never raises.
        # Part by part, so that a long message does not crowd out the frames
        parts = [shortened(part, LONGEST_MESSAGE) for part in (f"{name}: {trace}", *trace.format())]
        return cls(parts[0], "".join(parts[1:]), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.traceback, self.ended_by)


class ScenarioError(Exception):
    """The scenario cannot check anything, whatever the subject did."""

    def __init__(self, message: str, traceback: str = "") -> None:
        super().__init__(message)
        self.traceback = traceback


class CannotRun(Exception):
    """The check cannot start."""
