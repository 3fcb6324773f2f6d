"""The outcome of an audit."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from ..api.results import Finding
from ..api.text import storable
from ..api.versions import installed_versions
from ..trace.values import as_data
from .bounds import COARSE
from .judge import Judge
from .learning import Group, Reward
from .ledger import STAGES

SCHEMA = 1
RIGHT, IN_PART, WRONG, NOT_CHECKED = "right", "right in part", "wrong", "not checked"
VERDICTS = {0: "right", 1: "wrong", 2: "could not judge"}


@dataclass
class StageResult:
    """Of all the steps: the first that differs, or else the one nearest to its bound."""

    stage: str
    about: str
    status: str
    step: int | None = None
    error: float | None = None
    bound: float | None = None
    message: str = ""
    cause: str = ""
    found: str = ""  # The offending text or value
    expected: str = ""
    not_checked: list[str] = field(default_factory=list)


@dataclass
class Audit:
    facts: dict[str, str]
    steps: list[int]
    stages: list[StageResult]
    first_difference: StageResult | None
    status: int
    verdict: str
    warnings: list[str]
    figures: dict[str, float]
    rewards: list[Reward]
    groups: list[Group]

    @classmethod
    def of(cls, judge: Judge) -> "Audit":
        stages = [stage_result(judge, stage) for stage in STAGES]
        first = min((each for each in stages if each.status == WRONG), key=lambda each: each.step or 0, default=None)
        learning, (status, verdict) = judge.learning, outcome(judge, stages, first)
        return cls(
            facts_of(judge),
            judge.trace.steps,
            stages,
            first,
            status,
            verdict,
            list(learning.warnings()),
            learning.figures(),
            learning.by_reward(),
            learning.examples(),
        )

    def json(self) -> str:
        head: dict[str, Any] = {"schema": SCHEMA, "outcome": VERDICTS[self.status], "versions": installed_versions()}
        return json.dumps(as_data(head | asdict(self)), indent=1) + "\n"


def stage_result(judge: Judge, stage: Any) -> StageResult:
    findings = [pair for pair in judge.ledger.findings if pair[1].stage == stage]
    gaps = [
        reason
        if steps == judge.trace.steps or reason in judge.ledger.of_the_run
        else f"{named(steps).capitalize()}: {reason}"
        for (name, reason), steps in judge.ledger.gaps.items()
        if name == stage
    ]
    if not findings:
        return StageResult(stage, STAGES[stage], NOT_CHECKED, not_checked=storable(gaps or ["The steps have none."]))
    step, finding = next((pair for pair in findings if pair[1].fails), max(findings, key=lambda pair: pair[1].excess))
    status = WRONG if finding.fails else IN_PART if gaps else RIGHT
    measured = (finding.error, finding.bound) if finding.bound or finding.error else (None, None)
    return StageResult(stage, STAGES[stage], status, step, *measured, *explanation(finding), not_checked=storable(gaps))


def explanation(finding: Finding) -> tuple[str, str, str, str]:
    texts = finding.message, finding.cause, finding.details.get("found", ""), finding.details.get("expected", "")
    return storable(texts) if finding.fails else ("", "", "", "")


def outcome(judge: Judge, stages: list[StageResult], first: StageResult | None) -> tuple[int, str]:
    header, steps = judge.header, judge.trace.steps
    if first and header.added_options:
        return 2, (
            f"Step {first.step} differs at `{first.stage}`, but the run sets {', '.join(header.added_options)}, "
            "which the oracle lacks. Declare what the trainer does on purpose in its `conformance`, and record again."
        )
    if first:
        return 1, f"The run is wrong. It first differs at `{first.stage}`, in step {first.step}."
    if (gradient := next(each for each in stages if each.stage == "gradient")).status == NOT_CHECKED:
        return 2, f"Nothing that was checked is wrong, but the gradient was not judged. {gradient.not_checked[0]}"
    unchecked = ", ".join(each.stage for each in stages if each.status == NOT_CHECKED)
    coarse = ", ".join(each.stage for each in stages if any(COARSE in reason for reason in each.not_checked))
    notes = [f"Not checked: {unchecked}."] * bool(unchecked)
    notes += [f"Checked only for gross errors: {coarse}."] * bool(coarse)
    notes += [f"The oracle lacks {', '.join(header.added_options)}, which changed nothing."] * bool(
        header.added_options
    )
    if missing := sorted(set(header.steps) - set(steps)):
        notes.append(f"The trace is partial: it lacks {named(missing)}.")
    return 0, " ".join([f"The run is right in {named(steps)}.", *notes])


def named(steps: Sequence[int]) -> str:
    if len(steps) > 2 and steps[-1] - steps[0] == len(steps) - 1:
        return f"steps {steps[0]} to {steps[-1]}"
    return f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}"


def facts_of(judge: Judge) -> dict[str, str]:
    header, model = judge.header, judge.header.model
    adapter = f", with {model.peft_config.get('peft_type')}" if model.peft_config else ""
    processes = f"{header.data_parallel_size} data-parallel process{'es' * (header.data_parallel_size > 1)}"
    return {
        "Trace": f"{judge.trace.folder}, {named(judge.trace.steps)}",
        "Trainer": f"{header.trainer}, in {header.precision} on {processes}",
        "Model": f"{model.name or model.class_name}{adapter}",
        "Recorded": ", ".join(f"{name} {version}" for name, version in header.versions.items()),
        "Oracle": f"on {judge.device}",
    }
