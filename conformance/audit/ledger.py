"""What an audit has found, and what it could not check, by step and stage."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..api.results import Finding, Stage

# In the order of cause and effect
STAGES: dict[Stage, str] = {
    "order": "the rows, their groups and their order",
    "prompts": "the tokens that the sampler was given",
    "sampling": "that the samples came from the current policy",
    "masks": "where completions end, and the tokens trained on",
    "rewards": "what the rewards were given",
    "advantages": "each completion's advantage",
    "log-probs": "each token's log-prob",
    "loss": "the loss",
    "gradient": "the gradient and its norm",
    "update": "the learning rate and the optimizer's step",
    "optimizer state": "the moments and weights, from step to step",
    "metrics": "the logged values",
}
# What cannot be worked out without a stage
NEEDED_BY: dict[str, tuple[Stage, ...]] = {
    "order": ("prompts", "sampling", "masks", "rewards", "advantages", "log-probs", "loss", "gradient", "metrics"),
    "masks": ("advantages", "log-probs", "loss", "gradient", "metrics"),
    "advantages": ("loss", "gradient"),
    "log-probs": ("sampling", "loss", "gradient"),
    "loss": ("gradient",),
}
TOO_COARSE = 0.5  # A bound of this much of the value would pass almost anything.


class CannotJudge(Exception):
    """Neither this stage nor those that need it."""

    def __init__(self, stage: Stage, reason: str) -> None:
        super().__init__(reason)
        self.stage = stage


@dataclass
class Ledger:
    step: int = 0  # That is being judged
    findings: list[tuple[int, Finding]] = field(default_factory=list)
    gaps: dict[tuple[str, str], list[int]] = field(default_factory=dict)  # The steps, by stage and reason
    of_the_run: set[str] = field(default_factory=set)  # The reasons among those that are about no one step
    blocked: set[str] = field(default_factory=set)  # In this step

    def begin(self, step: int) -> None:
        self.step, self.blocked = step, set()

    def add(self, findings: Iterable[Finding]) -> None:
        """Of each stage it keeps the first that fails, or else the one nearest to its bound."""
        for finding in findings:
            for stage, reason in finding.not_checked.items():
                self.note(stage, reason)
            if finding.stage in self.blocked or (finding.not_checked and not finding.message):
                continue
            kept = next(
                (pair for pair in self.findings if pair[0] == self.step and pair[1].stage == finding.stage), None
            )
            if kept is None or (not kept[1].fails and finding.excess > kept[1].excess):
                self.findings = [pair for pair in self.findings if pair is not kept] + [(self.step, finding)]

    def note(self, stage: str, reason: str) -> None:
        """Of a part of a stage that is not checked."""
        if self.step not in (steps := self.gaps.setdefault((stage, reason), [])):
            steps.append(self.step)

    def block(self, stage: str, reason: str) -> None:
        for each in (stage, *NEEDED_BY.get(stage, ())):
            if each not in self.blocked:
                self.blocked.add(each)
                self.note(each, reason)

    def note_of_the_run(self, findings: Iterable[Finding]) -> None:
        for stage, reason in (pair for finding in findings for pair in finding.not_checked.items()):
            self.note(stage, reason)
            self.of_the_run.add(reason)

    def has_gap(self, stage: Stage) -> bool:
        return any(name == stage and self.step in steps for (name, _), steps in self.gaps.items())

    def of_step(self, stage: Stage) -> Finding | None:
        return next((each for step, each in self.findings if step == self.step and each.stage == stage), None)

    def excuse(self, finding: Finding, reason: str) -> None:
        self.findings = [pair for pair in self.findings if pair[1] is not finding]
        self.note(finding.stage, reason)


def agreed(stage: Stage, message: str) -> Finding:
    return Finding(stage, 0, 0, message)


def differs(stage: Stage, message: str, cause: str = "", **shown: str) -> Finding:
    """`shown` is the offending text as it was `found`, and as it is `expected`."""
    return Finding(stage, None, None, message, dict(shown), cause)


def unchecked(stage: Stage, reason: str) -> Finding:
    return Finding(stage, 0, 0, "", not_checked={stage: reason})
