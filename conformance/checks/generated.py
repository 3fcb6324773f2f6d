"""Checking a generated scenario: as much of its case as the subject supports, and on a failure the least that fails."""

import math
import time
from dataclasses import dataclass, field, replace

from scenarios.generated.cases import Case, described, written
from scenarios.kinds import Generated

from ..api.job import Unsupported
from ..api.results import Finding, NotChecked, ScenarioError
from ..api.settings import Settings
from ..launch.distributed import Launcher
from .case import CaseCheck
from .fitting import Fitter
from .shrinking import shrunk

MOST_SHRUNK = 12  # By one process. A subject with more faults than that has enough to mend.
# One fault may show first at any of these, by what else the case has.
OF_THE_UPDATE = {"advantages", "log-probs", "loss", "gradient", "update"}


@dataclass
class Learnt:
    """What a process has found out about a subject, so that no later case has to again."""

    fitter: Fitter = field(default_factory=Fitter)
    smallest: list[tuple[Case, Finding]] = field(default_factory=list)  # Cases that fail, and how


LEARNT: dict[str, Learnt] = {}


def check_generated(scenario: Generated, launcher: Launcher) -> Finding:
    name, deadline = launcher.subject.name, time.monotonic() + (Settings.current().time_limit or math.inf) / 2
    learnt = LEARNT.setdefault(name, Learnt()) if name else Learnt()
    while True:
        fitted = learnt.fitter.fitted(scenario, launcher)
        check = CaseCheck(
            launcher,
            fitted.ignored,
            skips_self_checks=scenario.skips_self_checks,
            ignored_metrics=fitted.ignored_metrics,
        )
        try:
            finding = check.outcome(fitted.case)
            break
        except Unsupported as refusal:
            if isinstance(refusal, NotChecked) or not scenario.is_mix:
                raise
            learnt.fitter.learn_of(refusal, fitted.case, check)
    is_known = scenario.id in launcher.subject.inherited_failures
    if finding.fails and not is_known:
        finding = with_smallest_case(finding, fitted.case, check, learnt, deadline)
    left_out = {value: gap._asdict() for value, gap in fitted.left_out.items()}
    details = finding.details | {"case": written(fitted.case), "left_out": left_out}
    return replace(finding, details=details, not_checked=finding.not_checked | fitted.ignored)


def may_be_the_same(other: Finding, failure: Finding) -> bool:
    """A case may have two faults. One that acts in step 1 still does so in a smaller case."""
    if (
        failure.message.startswith("Step 1:")
        and other.message.startswith("Step ")
        and not other.message.startswith("Step 1:")
    ):
        return False
    return other.stage == failure.stage or {other.stage, failure.stage} <= OF_THE_UPDATE


def with_smallest_case(failure: Finding, case: Case, check: CaseCheck, learnt: Learnt, deadline: float) -> Finding:
    def fails(smaller: Case) -> bool:
        try:
            outcome = check.outcome(smaller) if time.monotonic() < deadline else None
        except (Unsupported, ScenarioError):
            return False
        return bool(outcome and outcome.fails and may_be_the_same(outcome, failure))

    parts = [each for each in learnt.smallest if each[0].items() <= case.items() and may_be_the_same(each[1], failure)]
    parts.sort(key=lambda each: each[1].stage != failure.stage)
    if not parts and len(learnt.smallest) < MOST_SHRUNK:
        smallest = shrunk(case, fails)
        if time.monotonic() < deadline:
            parts.append((smallest, replace(check, explains=True).outcome(smallest)))
            learnt.smallest += parts
    if not parts:
        return replace(failure, cause=f"{failure.cause} Rerun it alone to find the values that matter.".strip())
    smallest, explained = parts[0]
    where = f"Only with {described(smallest)}." if smallest else "Even with every input and option at its plainest."
    if failure.stage == "sampling" and len(smallest) > 1:
        where += " Some of these may only add the tokens that it takes to show."
    there = f"With those alone: {explained.message}" if explained.message != failure.message else ""
    proposed = {name: explained.details[name] for name in ("convention", "effects") if name in explained.details}
    details = failure.details | proposed | {"smallest": written(smallest)}
    return replace(failure, cause=" ".join(filter(None, [where, explained.cause, there])), details=details)
