"""Checking that a subject trains as the oracle does."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from scenarios.kinds import Offload, Parity, Run, Sharded

from ..api.declaration import Declaration
from ..api.job import Unsupported
from ..api.results import Finding
from ..compare.controls import check_sound
from ..compare.diagnosis import diagnose
from ..compare.inputs import input_findings
from ..compare.patterns import NOT_FINITE
from ..compare.stages import Comparison, comparison_for, update_error
from ..fixtures.observation import Observation
from ..launch.distributed import Launcher
from .offloading import SavedTensors, compiled_memory
from .saved import saved_weights


def check_parity(scenario: Parity, launcher: Launcher) -> Finding:
    declaration, capabilities = launcher.subject.declaration, launcher.subject.capabilities
    run, saved = declaration.applied_to(scenario.run), SavedTensors()
    with saved.watching() if isinstance(scenario, Offload) and not capabilities.is_compiled else nullcontext():
        found = launcher.observe(run)

    def further_findings() -> Iterator[Finding]:
        if run.saves:
            yield saved_weights(run, found, declaration.saves_in_bf16)
        if isinstance(scenario, Sharded):
            yield from shard_sizes(scenario, found)
        # Only XLA's CPU device tells how much memory a graph works in.
        if isinstance(scenario, Offload) and not capabilities.on_neuron_cores:
            yield compiled_memory(scenario, run, launcher) if capabilities.is_compiled else saved.finding(scenario)

    return check_observation(
        scenario, declaration, found, further_findings(), scenario.id in launcher.subject.inherited_failures
    )


def shard_sizes(scenario: Sharded, found: Observation) -> Iterator[Finding]:
    for kind, limit in {"weights": scenario.most_weights, "optimizer state": scenario.most_optimizer}.items():
        fraction = found.steps[-1].shard_fractions.get(kind)
        if limit < 1 and fraction is not None:
            yield Finding("memory", fraction, limit, f"One device holds {fraction:.0%} of the {kind}.")


def check_observation(
    scenario: Parity,
    declaration: Declaration,
    found: Observation,
    further_findings: Iterable[Finding],
    is_known: bool = False,
) -> Finding:
    """`further_findings` are read only if the run agrees with the oracle's."""
    if declaration.selection and scenario.run.recording.reversed_in_rollouts_of:
        scenario = replace(scenario, same_as=None)  # A rule may break ties by position, so it is held to this order.
    run = declaration.applied_to(scenario.run)
    require_order(
        run, declaration, found, bool(scenario.metrics and declaration.conventions.get("metrics_by_micro_batch"))
    )
    if failure := next(input_findings(run, found), None):
        return failure
    comparison = comparison_for(scenario, declaration, found)
    findings = comparison.findings(found)
    precision = {} if comparison.precision == "fp32" else {"precision": comparison.precision}
    if failure := next((finding for finding in findings if finding.fails), None):
        describe_update(failure, findings, comparison, found)
        diagnose(failure, scenario, declaration, comparison, found, is_known)
        failure.details |= precision
        return failure

    further = list(further_findings)
    if failure := next((finding for finding in further if finding.fails), None):
        return failure

    not_checked = dict(found.not_checked)
    if unreached := check_sound(scenario, declaration, comparison, found):
        not_checked["controls"] = unreached
    if missing := comparison.not_logged(found):
        not_checked["metrics"] = f"All that is logged agrees, but the log has no {', '.join(missing)}."
        if not isinstance(scenario, Sharded):  # That is about the update.
            raise Unsupported(not_checked["metrics"])
    if blurred := comparison.lost_in_rounding():
        not_checked["metrics"] = f"Lost in the rounding of {comparison.precision}: {', '.join(blurred)}."
    if declaration.objective and (unknown := comparison.not_in_the_oracle()):
        note = f"Not compared: {', '.join(unknown)}. The declared objective can give them with batch.log."
        not_checked["metrics"] = f"{not_checked.get('metrics', '')} {note}".strip()
    closest = max(findings, key=lambda finding: finding.excess)
    stages = list(dict.fromkeys(each.stage for each in findings + further))
    message = " ".join(finding.message for finding in further if finding.message)
    return replace(closest, message=message, cause="", details={"stages": stages, **precision}, not_checked=not_checked)


def describe_update(failure: Finding, findings: list[Finding], comparison: Comparison, found: Observation) -> None:
    """Add to the first failure what it does to the update."""
    updates = [finding for finding in findings if finding.stage == "update"]
    error = update_error(found, comparison.exact)
    if failure.stage != "masks" and not any(finding.fails for finding in updates):
        failure.message += " Every update is right all the same, so only what is reported differs."
    elif math.isfinite(error):
        failure.message += f" The update is off by up to {float(f'{100 * error:.3g}'):g}%."
        # One number has no pattern, but the gradient that comes of it may.
        if failure.stage == "loss":
            failure.cause = next((finding.cause for finding in findings if finding.fails and finding.cause), "")
        elif failure.stage in ("gradient", "update") and comparison.precision != "fp32":  # Only pooled does it show.
            failure.cause = next((finding.cause for finding in reversed(updates) if finding.cause), failure.cause)
    else:
        failure.message += " The update is not finite."
        failure.cause = NOT_FINITE
    failure.details = {"update_error": error if math.isfinite(error) else None}


def require_order(run: Run, declaration: Declaration, found: Observation, logs_by_micro_batch: bool) -> None:
    is_unknown = declaration.micro_batches == "observed" and not all(step.samples for step in found.steps)
    if is_unknown and depends_on_order(run.plainly().options, logs_by_micro_batch or bool(run.router_loss_coef)):
        raise Unsupported("This depends on the order of the micro-batches, and no samples were reported.")


def depends_on_order(options: Mapping[str, Any], logs_by_micro_batch: bool) -> bool:
    accumulation = options["gradient_accumulation_steps"]
    micro_batches = options.get("steps_per_generation", accumulation)
    by_micro_batch = (
        logs_by_micro_batch
        or options.get("loss_type") == "bnpo"
        or options.get("top_entropy_quantile", 1) < 1
        or any(options.get(name) for name in ("entropy_coef", "use_adaptive_entropy"))
    )
    return bool(accumulation % micro_batches or (micro_batches > 1 and by_micro_batch))
