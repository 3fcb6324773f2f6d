"""Checking one generated case. Nobody has looked at its data, so a verdict that may be chance is drawn again."""

from dataclasses import dataclass, replace

from scenarios.generated.axes import AXES
from scenarios.generated.cases import Case, without
from scenarios.generated.runs import run_of
from scenarios.kinds import Parity, Run
from scenarios.vocabulary import PAD

from ..api.declaration import Declaration
from ..api.job import Unsupported
from ..api.results import Finding, Mismatch, NotChecked, ScenarioError
from ..compare.controls import WIDEST_BOUNDS, is_near_threshold
from ..compare.diagnosis import diagnose
from ..compare.inputs import input_findings
from ..compare.stages import Comparison, comparison_for
from ..fixtures.observation import Observation
from ..launch.distributed import Launcher
from .parity import depends_on_order, describe_update
from .precision import in_precision
from .sampling import check_sampled

DRAWS = 3
# A bound rests on one run's rounding, which another's may pass by luck. It never does by this much.
WITHIN_LUCK = 30
COMPARED_ANYWAY = ("loss", "step", "reward")


@dataclass
class Doubt(Exception):
    """This draw of the data cannot decide. `failure` is what it found, if that may be rounding."""

    reason: str
    failure: Finding | None = None


def check_case(case: Case, launcher: Launcher, explains: bool = False) -> Finding:
    doubts = []
    for draw in range(DRAWS):
        try:
            return check_draw(case, draw, launcher, explains)
        except Mismatch as error:
            return Finding(error.stage, None, None, str(error), cause=error.cause)
        except Doubt as doubt:
            doubts.append(doubt)
    if len(failures := [each.failure for each in doubts if each.failure]) > 1:
        return failures[0]
    raise NotChecked(f"In {DRAWS} draws of the data, none could decide. {doubts[0].reason}", "explore with other seeds")


def run_for(case: Case, declaration: Declaration, draw: int = 0) -> Run:
    run = run_of(case, "text" in declaration.supports, draw)
    return in_precision(Parity("", "", run, {}), declaration).run


def check_draw(case: Case, draw: int, launcher: Launcher, explains: bool) -> Finding:
    declaration = launcher.subject.declaration
    planned = run_for(case, declaration, draw)
    run = declaration.applied_to(planned)
    found = launcher.observe(run)
    if failure := next(input_findings(run, found), None):
        return failure
    if run.live and (sampled := check_sampled(run, found)).fails:
        return sampled
    if any(tokens[-1] == PAD for step in found.rewarded for _, tokens in step if run.live):
        raise Doubt("A completion was cut off on the pad token, which some trainers take for a stop.")
    if declaration.micro_batches == "observed" and not all(step.samples for step in found.steps):
        by_micro_batch = bool(run.router_loss_coef or declaration.conventions.get("metrics_by_micro_batch"))
        if depends_on_order(run.plainly().options, by_micro_batch):
            raise Unsupported("This depends on the order of the micro-batches, and no samples were reported.")

    scenario = Parity("", "", replayed(planned, found), {})
    try:
        comparison = comparison_for(scenario, declaration, found)
    except ScenarioError as error:
        if "FloatingPointError" not in str(error):
            raise
        raise Doubt("The run diverges.") from error
    comparison.metrics = metrics_of(run, comparison.exact)
    findings = comparison.findings(found)
    if not (failures := [finding for finding in findings if finding.fails]):
        return closest_to_failing(findings, comparison)
    failure = failures[0]
    describe_update(failure, findings, comparison, found)
    if explains:
        controls = controls_of(case, scenario.run, declaration, draw, found)
        diagnose(
            failure, replace(scenario, controls=controls, metrics=comparison.metrics), declaration, comparison, found
        )
    if all(each.excess < WITHIN_LUCK for each in failures) and comparison.precision == "fp32":
        raise Doubt("Its difference may be rounding.", failure)
    if meets_a_threshold(failure, scenario.run, declaration, comparison, found):
        raise Doubt("A value lies so near a threshold that rounding could put it on either side.")
    return failure


def replayed(run: Run, found: Observation) -> Run:
    """With the completions that the subject sampled for itself, if it did."""
    if not run.live:
        return run
    answers = tuple((*each, ()) for step in found.rewarded for each in step)
    return run.but(live=False, recording=replace(run.recording, answers=answers))


def metrics_of(run: Run, exact: Observation) -> tuple[str, ...]:
    names = dict.fromkeys(name for step in exact.steps for name in step.log)
    # Trainers differ on whether a group is flat before RLOO's KL penalty or after, and with one scored completion.
    if run.algorithm == "rloo" or run.rewards[0] == "sometimes":
        names.pop("frac_reward_zero_std")
    return tuple(name for name in names if name not in COMPARED_ANYWAY)


def closest_to_failing(findings: list[Finding], comparison: Comparison) -> Finding:
    bounds = sorted(each.bound or 0 for each in findings if each.stage == "update" and not each.details)
    if not bounds or not bounds[len(bounds) // 2] <= WIDEST_BOUNDS[comparison.precision]:
        raise Doubt("The run moves the weights too little for a wrong update to show.")
    closest = max(findings, key=lambda finding: finding.excess)
    stages = list(dict.fromkeys(each.stage for each in findings))
    return replace(closest, message="", cause="", details={"stages": stages})


def meets_a_threshold(
    failure: Finding, run: Run, declaration: Declaration, comparison: Comparison, found: Observation
) -> bool:
    """Whether a nudge makes the oracle's own update jump."""
    if failure.stage in ("masks", "rewards", "advantages", "log-probs") or comparison.precision != "fp32":
        return False
    return is_near_threshold(run, declaration, comparison, found)


def controls_of(case: Case, run: Run, declaration: Declaration, draw: int, found: Observation) -> dict[str, Run]:
    """The run without each of its options, for a subject that ignores one."""
    others = {name: replayed(run_for(without(case, [name]), declaration, draw), found) for name in case}
    return {
        f"{name}={AXES[name].default}": other.but(learning_rate=run.options["learning_rate"])
        for name, other in others.items()
        if (other.model, other.recording, other.steps) == (run.model, run.recording, run.steps)
    }
