"""Checking a generated scenario: as much of its case as the subject supports, and on a failure the least that fails."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from scenarios.generated.axes import AXES
from scenarios.generated.axis import Condition
from scenarios.generated.cases import Case, described, holds, parsed_condition, smallest_case, without, written
from scenarios.generated.runs import run_of
from scenarios.kinds import Generated

from ..api.job import Unsupported
from ..api.results import Crash, Finding, NotChecked, ScenarioError
from ..api.settings import Settings
from ..launch.distributed import Launcher
from ..subjects.loaded import LoadedSubject
from .case import check_case, run_for
from .remedies import remedy_of
from .shrinking import shrunk

MOST_SHRUNK = 12  # By one worker. A subject with more faults than that has enough to mend.
FIX_KNOWN = "fix the known failures"


class Gap(NamedTuple):
    """Why a value is left out of a case."""

    reason: str
    remedy: str


@dataclass
class Learnt:
    """What a process has found out about a subject, so that no later case has to again."""

    declined: list[tuple[Case, Gap]] = field(default_factory=list)
    smallest: list[tuple[Case, Finding]] = field(default_factory=list)  # Cases that fail, and how
    fails: dict[str, bool] = field(default_factory=dict)  # By case


LEARNT: dict[str, Learnt] = {}


def check_generated(scenario: Generated, launcher: Launcher) -> Finding:
    subject, started = launcher.subject, time.monotonic()
    learnt = LEARNT.setdefault(subject.name, Learnt()) if subject.name else Learnt()
    case, left_out = scenario.case, dict[str, Gap]()
    while True:
        while gap := next(gaps_in(case, scenario, launcher, learnt), None):
            name, why = gap
            if not scenario.is_mix:
                raise NotChecked(*why)
            left_out[f"{name}={case[name]}"], case = why, without(case, [name])
        try:
            finding = outcome_of(case, launcher)
            break
        except NotChecked:
            raise
        except Unsupported as refusal:
            if not scenario.is_mix:
                raise
            learn_of_refusal(case, refusal, launcher, learnt)
    details = {"case": written(case), "left_out": {value: gap._asdict() for value, gap in left_out.items()}}
    finding = with_smallest_case(finding, case, launcher, learnt, started) if finding.fails else finding
    return replace(finding, details=finding.details | details)


def gaps_in(case: Case, scenario: Generated, launcher: Launcher, learnt: Learnt) -> Iterator[tuple[str, Gap]]:
    """The axes whose values must be left out."""
    subject = launcher.subject
    for name, value in case.items():
        if gap := lack_of(name, value, subject):
            yield name, gap
    for part, gap in learnt.declined:
        if part.items() <= case.items():
            yield list(part)[-1], gap
    if not scenario.is_mix:
        return
    listed = dict.fromkeys(Settings.current().known_cases)
    inherited = {when: known for known in subject.inherited_failures.values() for when in known.when}
    for text in listed | inherited:
        condition = parsed_condition(text)
        changed = [name for name in AXES if name in condition and name in case]
        if changed and holds(condition, case) and (text in listed or still_fails(condition, launcher, learnt)):
            yield changed[-1], Gap(f"It is known to fail with {text}.", FIX_KNOWN)


def lack_of(name: str, value: str, subject: LoadedSubject) -> Gap | None:
    declaration, run = subject.declaration, run_of({name: value}, text=False)
    if features := " and ".join(map(repr, sorted(run.needs - set(declaration.supports)))):
        return Gap(f"The subject does not support {features}.", f"declare support for {features}")
    if options := ", ".join(declaration.lacking(run)):
        return Gap(declaration.own_options.refusal(run), f"take the option {options}")
    if run.tuning and not set(run.tuning) & set(subject.capabilities.applies_tuning):
        return Gap(
            f"The subject does not apply {' or '.join(run.tuning)}.", "apply job.tuning, and list it in applies_tuning"
        )
    if run.live and run_for({}, declaration).options["bf16"]:
        return Gap("Sampling is not checked in bf16.", "check in fp32")
    return None


def still_fails(condition: Condition, launcher: Launcher, learnt: Learnt) -> bool:
    """A subclass of TRL's trainer may have mended one of its faults, and is then held to that."""
    case = smallest_case(condition)
    if written(case) not in learnt.fails:
        try:
            learnt.fails[written(case)] = outcome_of(case, launcher).fails
        except Unsupported:
            learnt.fails[written(case)] = True
    return learnt.fails[written(case)]


def outcome_of(case: Case, launcher: Launcher, explains: bool = False) -> Finding:
    try:
        return check_case(case, launcher, explains)
    except Crash as crash:
        return Finding("run", None, None, str(crash), {"traceback": crash.traceback, "ended_by": crash.ended_by})


def learn_of_refusal(case: Case, refusal: Unsupported, launcher: Launcher, learnt: Learnt) -> None:
    """A subject need not say in advance what it declines. If that is every case, so is this one declined."""
    refusals = [refusal]

    def is_declined(smaller: Case) -> bool:
        try:
            outcome_of(smaller, launcher)
        except NotChecked:
            return False
        except Unsupported as error:
            refusals.append(error)
            return True
        return False

    if not (part := shrunk(case, is_declined)):
        raise refusals[-1]
    learnt.declined.append((part, Gap(str(refusals[-1]), remedy_of(refusals[-1]) or f"train with {written(part)}")))


def with_smallest_case(failure: Finding, case: Case, launcher: Launcher, learnt: Learnt, started: float) -> Finding:
    limit, is_cut_short = Settings.current().time_limit / 2 or float("inf"), False

    def fails(smaller: Case) -> bool:
        nonlocal is_cut_short
        is_cut_short |= time.monotonic() - started > limit
        try:
            return not is_cut_short and outcome_of(smaller, launcher).fails
        except (Unsupported, ScenarioError):
            return False

    known = next((each for each in learnt.smallest if each[0].items() <= case.items()), None)
    if not known and len(learnt.smallest) < MOST_SHRUNK:
        smallest = shrunk(case, fails)
        if not is_cut_short and (explained := outcome_of(smallest, launcher, explains=True)).fails:
            learnt.smallest.append(known := (smallest, explained))
    if not known:
        note = "It was not shrunk, for lack of time. Rerunning it alone does that."
        return replace(
            failure, cause=f"{failure.cause} {note}".strip(), details=failure.details | {"smallest": written(case)}
        )
    smallest, explained = known
    where = f"Only with {described(smallest)}." if smallest else "Even with every input and option at its plainest."
    there = f"There: {explained.message}" if explained.message != failure.message else ""
    proposed = {name: explained.details[name] for name in ("convention", "effects") if name in explained.details}
    details = failure.details | proposed | {"smallest": written(smallest)}
    return replace(failure, cause=" ".join(filter(None, [where, there, explained.cause])), details=details)
