"""Judging a parity scenario, and checking that the scenario itself is sound."""

from dataclasses import replace
from itertools import takewhile

from scenarios.kinds import Parity, Run

from . import oracle
from .interface import Subject
from .results import Finding, Mismatch, ScenarioError
from .running import Observation, observe
from .stages import Comparison
from .subjects.reference import ReferenceSubject

# The widest bound on an update, as a share of it, that still checks anything.
WIDEST_BOUNDS = {"fp32": 1e-3, "bf16": 0.5}
# How many times over its bound a control must be.
CONTROL_MARGINS = {"fp32": 100, "bf16": 2}
CLIP_MARGIN = 1e-4
WILD = 3


def judge_parity(scenario: Parity, subject: Subject) -> Finding:
    found = observe(subject, scenario.run)
    run = scenario.same_as or scenario.run
    comparison = comparison_for(scenario, run, found)
    findings = list(comparison.findings(found))
    if failure := next((finding for finding in findings if finding.excess > 1), None):
        if all(finding.excess <= 1 for finding in findings if finding.stage == "update") and failure.stage != "masks":
            failure.message += " Every update is right all the same, so only what is reported differs."
        return failure
    check_sound(scenario, run, comparison, found)
    closest = max(findings, key=lambda finding: finding.excess)
    return replace(closest, message="", details={"stages": list(dict.fromkeys(each.stage for each in findings))})


def by_oracle(run: Run, following: Observation | None, fp64: bool = True) -> Observation:
    """Each step starts from the weights that `following` had, or rounding would compound from step to step."""
    # A step that moves a weight this far has failed already, and what it leaves could make the oracle overflow.
    sane = takewhile(
        lambda step: all((value.abs() < WILD).all() for value in step.weights.values()),
        following.steps if following else [],
    )
    subject = ReferenceSubject(oracle.package().GRPOTrainer, fp64, [step.weights for step in sane])
    try:
        return replace(observe(subject, run.but(bf16=False) if fp64 else run), followed=following)
    except Mismatch as error:
        raise ScenarioError(f"The oracle could not make this run: {error}") from error


def comparison_for(scenario: Parity, run: Run, found: Observation) -> Comparison:
    exact, rounded = by_oracle(run, found), by_oracle(run, found, fp64=False)
    precision = "bf16" if run.options["bf16"] else "fp32"
    return Comparison(exact, rounded, precision, scenario.metrics, run.options["max_grad_norm"] > 0)


def check_sound(scenario: Parity, run: Run, comparison: Comparison, found: Observation) -> None:
    """A pass counts only if a wrong update would have failed."""
    exact, precision = comparison.exact, comparison.precision
    updates = [finding for finding in comparison.findings(exact) if finding.stage == "update" and not finding.details]
    widest = max((finding.bound or 0 for finding in updates), default=None)
    if widest is None:
        raise ScenarioError("The run moves no weight, so it would accept no update at all.")
    if not widest <= WIDEST_BOUNDS[precision]:
        raise ScenarioError(f"A bound is {widest:.2g} of its update, which is too wide for {precision}.")

    for name, control in scenario.controls.items():
        # Another model has other weights, so it cannot follow. Its first step is enough.
        other = by_oracle(control, found) if control.model == run.model else by_oracle(control.but(max_steps=1), None)
        if update_excess(comparison, other) < CONTROL_MARGINS[precision]:
            raise ScenarioError(f"The control {name!r} gives much the same update, so the case was not reached.")

    if any(step.log["clip_ratio/region_mean"] for step in exact.steps):
        low = run.options["epsilon"]
        high = run.options.get("epsilon_high", low)
        for shift in (-CLIP_MARGIN, CLIP_MARGIN):
            if update_excess(comparison, by_oracle(run.but(epsilon=low + shift, epsilon_high=high + shift), found)) > 1:
                raise ScenarioError("A ratio lies so near a clip threshold that rounding could put it on either side.")


def update_excess(comparison: Comparison, other: Observation) -> float:
    """How far past its bound the update is, which is all that a subject has to show."""
    return max(
        finding.excess
        for index in range(len(other.steps))
        for finding in comparison.by_tensor(
            "update", *(each.update(index) for each in (other, comparison.exact, comparison.rounded))
        )
    )
