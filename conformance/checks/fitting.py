"""Fitting a case to a subject. A case has many values, and one that the subject lacks must not cost all the others."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from scenarios.generated.axes import AXES
from scenarios.generated.cases import Case, holds, parsed, parsed_condition, without, written
from scenarios.generated.catalogue import OF_A_CASE
from scenarios.generated.runs import run_of
from scenarios.kinds import Generated

from ..api.job import Unsupported
from ..api.results import NotChecked
from ..api.settings import KnownCase, Settings
from ..launch.distributed import Launcher
from ..subjects.loaded import LoadedSubject
from .case import CaseCheck, run_for
from .remedies import remedy_of
from .shrinking import shrunk

ONLY_LOGGED = ("metrics", "evaluation")  # A fault at one of these stages hides none at another.


class Gap(NamedTuple):
    """Why a value is left out."""

    reason: str
    remedy: str


class Fitted(NamedTuple):
    case: Case
    left_out: dict[str, Gap]  # By `axis=value`
    ignored: dict[str, str]  # By stage, why it is not compared
    ignored_metrics: list[str]


@dataclass
class Fitter:
    declined: list[tuple[Case, str, Gap]] = field(default_factory=list)  # Values, and the axis among them to leave out
    has_fault: dict[str, bool] = field(default_factory=dict)  # Of those that it may have inherited, by their case

    def fitted(self, scenario: Generated, launcher: Launcher) -> Fitted:
        case, left_out = scenario.case, {}
        while found := next(self.gaps(case, scenario.is_mix, launcher), None):
            name, gap = found
            if not scenario.is_mix:
                raise NotChecked(*gap)
            left_out[f"{name}={case[name]}"], case = gap, without(case, [name])
        own = scenario.id.removeprefix(OF_A_CASE)
        entries = [launcher.subject.inherited_failures.get(scenario.id), *map(listed_cases().get, (own, written(case)))]
        # A scenario that is listed for a logged value must still show it.
        is_free = scenario.is_mix or not any(each and each.stage in (None, *ONLY_LOGGED) for each in entries)
        known = [each for each in self.known_failures(case, launcher) if each.stage in ONLY_LOGGED] if is_free else []
        ignored = {
            each.stage: f"It is known to fail{' in ' * bool(each.metrics)}{', '.join(each.metrics)} with {each.case}."
            for each in known
            if each.stage
        }
        patterns = [pattern for each in known if each.stage == "metrics" for pattern in each.metrics or ["*"]]
        return Fitted(case, left_out, ignored, patterns)

    def gaps(self, case: Case, is_mix: bool, launcher: Launcher) -> Iterator[tuple[str, Gap]]:
        """The axes whose values must go."""
        yield from ((name, gap) for name in case if (gap := lack_of(name, case[name], launcher.subject)))
        if declined := declined_part(case, launcher.subject):
            yield declined
        if not is_mix:
            return
        yield from ((name, gap) for part, name, gap in self.declined if part.items() <= case.items())
        for text, stage, _ in self.known_failures(case, launcher):
            if stage not in ONLY_LOGGED:
                gap = Gap(f"It is known to fail with {text}.", "fix the known failures")
                if not (names := [name for name in AXES if name in case and name in parsed_condition(text)]):
                    raise NotChecked(*gap)
                yield names[-1], gap

    def known_failures(self, case: Case, launcher: Launcher) -> Iterator[KnownCase]:
        """Those that the case has."""
        listed = listed_cases()
        yield from (known for text, known in listed.items() if holds(parsed_condition(text), case))
        for known in launcher.subject.inherited_failures.values():
            for text in (text for text in known.when if text not in listed and holds(parsed_condition(text), case)):
                if self.inherits(known.when[0], launcher):
                    yield KnownCase(text, known.stage, known.metrics)

    def inherits(self, text: str, launcher: Launcher) -> bool:
        """A subclass of TRL's trainer may have mended one of its faults, and is then held to that."""
        if text not in self.has_fault:
            try:
                self.has_fault[text] = CaseCheck(launcher).outcome(parsed(text)).fails
            except Unsupported:
                self.has_fault[text] = True
        return self.has_fault[text]

    def learn_of(self, refusal: Unsupported, case: Case, check: CaseCheck) -> None:
        """A subject need not say in advance what it declines. If that is every case, this raises its refusal."""
        words = [word for word in re.findall(r"\w+", str(refusal)) if word in run_of(case).options]
        named = [name for word in words for name in case if word in AXES[name].values[case[name]].settings]
        if named:  # A refusal takes no time, so nothing more need be learnt from it.
            self.declined.append((case, named[0], gap_of(refusal, {named[0]: case[named[0]]})))
            return
        refusals = [refusal]

        def is_declined(smaller: Case) -> bool:
            try:
                check.outcome(smaller)
            except NotChecked:
                return False
            except Unsupported as error:
                refusals.append(error)
                return True
            return False

        if not (part := shrunk(case, is_declined)):
            raise refusals[-1]
        self.declined.append((part, list(part)[-1], gap_of(refusals[-1], part)))


def listed_cases() -> dict[str, KnownCase]:
    return {each[0]: KnownCase(*each) for each in Settings.current().known_cases}


def gap_of(refusal: Unsupported, part: Case) -> Gap:
    return Gap(str(refusal), remedy_of(refusal) or f"train with {written(part)}")


def declined_part(case: Case, subject: LoadedSubject) -> tuple[str, Gap] | None:
    """The last axis of the fewest values that the subject says it cannot run."""

    def reason(part: Case) -> str:
        return subject.capabilities.declines(run_for(part, subject.declaration))

    if not reason(case):
        return None
    if not (part := shrunk(case, lambda smaller: bool(reason(smaller)))):
        raise Unsupported(reason(part))
    return list(part)[-1], gap_of(Unsupported(reason(part)), part)


def lack_of(name: str, value: str, subject: LoadedSubject) -> Gap | None:
    declaration, run = subject.declaration, run_of({name: value}, text=False)
    if features := " and ".join(map(repr, sorted(run.needs - set(declaration.supports)))):
        return Gap(f"The subject does not support {features}.", f"declare support for {features}")
    if options := ", ".join(declaration.lacking(run)):
        return Gap(declaration.own_options.refusal(run), f"take the option {options}")
    if run.tuning and not set(run.tuning) & set(subject.capabilities.applies_tuning):
        reason = f"The subject does not say that it applies {' or '.join(run.tuning)}."
        return Gap(reason, "apply job.tuning, and list it in applies_tuning")
    if run_for({}, declaration).options["bf16"] and (run.live or "experts" in run.needs):
        return Gap("bf16 is too coarse to judge it.", "check in fp32")
    return None
