"""Checking one generated case. Nobody has looked at its data, so a verdict that may be chance is drawn again."""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial

from scenarios.generated.axes import AXES
from scenarios.generated.cases import Case, without
from scenarios.generated.runs import run_of
from scenarios.kinds import Parity, Run
from scenarios.vocabulary import PAD

from ..api.declaration import Declaration
from ..api.results import Crash, Finding, Mismatch, NotChecked, ScenarioError
from ..compare.controls import WIDEST_BOUNDS
from ..compare.diagnosis import diagnose
from ..compare.inputs import input_findings
from ..compare.stages import Comparison, comparison_for, flattened, update_error
from ..fixtures.observation import Observation
from ..launch.distributed import Launcher
from ..oracle.trainer import TIED_ENTROPIES
from .chance import BY_TENSOR, has_zero_advantage, is_still, meets_a_threshold
from .parity import describe_update, require_order
from .precision import in_precision
from .sampling import check_sampled

DRAWS, MOST_DRAWS = 3, 8  # One that has no advantage does not count among the first.
NO_ADVANTAGE = "No completion has an advantage, so the weights do not move."
# A bound rests on one run's rounding, which another's may pass by luck. It never does by this much.
WITHIN_LUCK = {"fp32": 30, "tf32": 2, "bf16": 2}
NOISE, SLIGHT = 1e-4, 0.02  # Of an update
COMPARED_ANYWAY = ("loss", "step", "reward")


@dataclass
class Doubt(Exception):
    """This draw of the data cannot decide. `failure` is what it found, if that may be rounding."""

    reason: str
    failure: Finding | None = None
    step: float = 1  # A factor on the learning rate of the draws that follow


@dataclass(frozen=True)
class CaseCheck:
    launcher: Launcher
    ignored: Collection[str] = ()  # Stages at which the case is known to fail, and that no update depends on
    explains: bool = False
    skips_self_checks: bool = False
    ignored_metrics: Collection[str] = ()  # Likewise, as patterns such as `clip_ratio/*`

    def outcome(self, case: Case) -> Finding:
        doubts: list[Doubt] = []
        for draw in range(MOST_DRAWS):
            if sum(each.reason != NO_ADVANTAGE for each in doubts) == DRAWS:
                break
            try:
                return self.of_draw(case, draw, math.prod(each.step for each in doubts))
            except Mismatch as error:
                return Finding(error.stage, None, None, str(error), cause=error.cause)
            except Crash as crash:
                details = {"traceback": crash.traceback, "ended_by": crash.ended_by}
                failure = Finding("run", None, None, str(crash), details)
                if crash.ended_by != FloatingPointError.__name__:
                    return failure
                doubts.append(Doubt("The run diverges.", failure, step=0.2))
            except ScenarioError as error:
                if FloatingPointError.__name__ not in str(error):
                    raise
                doubts.append(Doubt("The run diverges.", step=0.2))
            except Doubt as doubt:
                doubts.append(doubt)
        if len(failures := [each.failure for each in doubts if each.failure]) > 1:
            return failures[0]
        raise NotChecked(f"None of {len(doubts)} draws of the data could decide. {doubts[0].reason}", "explore further")

    def of_draw(self, case: Case, draw: int, step: float) -> Finding:
        declaration = self.launcher.subject.declaration
        planned = run_for(case, declaration, draw)
        planned = planned.but(learning_rate=step * planned.options["learning_rate"])
        run = declaration.applied_to(planned)
        found = self.launcher.observe(replace(run, skips_self_checks=self.skips_self_checks))
        if failure := next((each for each in input_findings(run, found) if each.stage not in self.ignored), None):
            return failure
        if run.live and (sampled := check_sampled(run, found)).fails:
            return sampled
        require_order(run, declaration, found, bool(declaration.conventions.get("metrics_by_micro_batch")))
        scenario = Parity("", "", replayed(planned, found), {})
        comparison = comparison_for(scenario, declaration, found)
        comparison.metrics = metrics_of(run, comparison.exact, self.ignored_metrics)
        findings = without_noise(comparison.findings(found), comparison.exact, found)
        failures = [finding for finding in findings if finding.fails]
        if is_still(comparison.exact) and is_still(found) and all(each.stage in BY_TENSOR for each in failures):
            raise Doubt(NO_ADVANTAGE)
        if not failures:
            return replace(closest_to_failing(findings, comparison), not_checked=dict(found.not_checked))

        describe_update(failures[0], findings, comparison, found)
        if self.explains:
            controls = controls_of(case, scenario.run, declaration, draw, found)
            diagnose(
                failures[0],
                replace(scenario, controls=controls, metrics=comparison.metrics),
                declaration,
                comparison,
                found,
            )
        is_at_threshold = partial(meets_a_threshold, failures[0], scenario.run, declaration, comparison, found)
        if run.live and any(tokens[-1] == PAD for step in found.rewarded for _, tokens in step):
            # That is enough to change the log.
            failure = None if failures[0].stage == "metrics" or is_at_threshold() else failures[0]
            raise Doubt("A completion was cut off on the pad token, which some trainers take for a stop.", failure)
        is_slight = failures[0].stage == "advantages" and update_error(found, comparison.exact) < SLIGHT
        are_clip_counts = all(each.stage == "metrics" and "clip_ratio" in each.message for each in failures)
        if (are_clip_counts or (is_slight and "model" in run.rewards)) and has_zero_advantage(comparison.exact):
            raise Doubt("An advantage that should be 0 is left to rounding.")
        if all(each.excess < WITHIN_LUCK[comparison.precision] for each in failures):
            raise Doubt("Its difference may be rounding.", failures[0])
        if is_at_threshold():
            raise Doubt("A value lies so near a threshold that rounding could put it on either side.")
        return failures[0]


def run_for(case: Case, declaration: Declaration, draw: int = 0) -> Run:
    run = run_of(case, "text" in declaration.supports, draw)
    return in_precision(Parity("", "", run, {}), declaration).run


def replayed(run: Run, found: Observation) -> Run:
    """With the completions that the subject sampled for itself, if it did."""
    if not run.live:
        return run
    answers = tuple((*each, ()) for step in found.rewarded for each in step)
    return run.but(live=False, recording=replace(run.recording, answers=answers))


def metrics_of(run: Run, exact: Observation, ignored: Collection[str]) -> tuple[str, ...]:
    """Without those on which trainers may differ in this run."""
    left_out = [*COMPARED_ANYWAY, TIED_ENTROPIES, *ignored, *["rewards/*"] * run.one_reward_name]
    logged = dict.fromkeys(name for step in exact.steps for name in step.log)
    names = [name for name in logged if not any(fnmatchcase(name, pattern) for pattern in left_out)]
    if {"sometimes", "seldom"} & set(run.rewards):  # The spread of one scored completion is 0, or is none.
        names = [name for name in names if not name.endswith("std")]
    if run.algorithm == "rloo" or run.live:  # A group is flat before RLOO's KL or after, and by chance if sampled.
        names = [name for name in names if name != "frac_reward_zero_std"]
    return tuple(names)


def without_noise(findings: list[Finding], exact: Observation, found: Observation) -> list[Finding]:
    """A tensor that is 0, or only what is left of terms that cancel, has no size to take a bound from.

    That happens where a step has no advantage and no KL yet. It is then held to the size of the run's largest update.
    """
    pairs = [[flattened(each.update(index).values()) for each in (found, exact)] for index in range(len(exact.steps))]
    largest = max(right.norm() for _, right in pairs)
    if not all((given - right).norm() <= NOISE * largest for given, right in pairs):
        return findings
    return [
        each
        for each in findings
        if not (each.stage in BY_TENSOR and each.fails and (each.details or (each.bound or 0) > 0.1))
    ]


def closest_to_failing(findings: list[Finding], comparison: Comparison) -> Finding:
    bounds = sorted(each.bound or 0 for each in findings if each.stage == "update" and not each.details)
    if not bounds or not bounds[len(bounds) // 2] <= WIDEST_BOUNDS[comparison.precision]:
        raise Doubt("The run moves the weights too little for a wrong update to show.", step=5)
    closest = max(findings, key=lambda finding: finding.excess)
    precision = {} if comparison.precision == "fp32" else {"precision": comparison.precision}
    stages = list(dict.fromkeys(each.stage for each in findings))
    return replace(closest, message="", cause="", details={"stages": stages} | precision)


def controls_of(case: Case, run: Run, declaration: Declaration, draw: int, found: Observation) -> dict[str, Run]:
    """The run without each of its options, for a subject that ignores one."""
    others = {name: replayed(run_for(without(case, [name]), declaration, draw), found) for name in case}
    return {
        f"{name}={AXES[name].default}": other.but(learning_rate=run.options["learning_rate"])
        for name, other in others.items()
        if (other.model, other.recording, other.steps) == (run.model, run.recording, run.steps)
    }
