"""Judging a parity scenario."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from scenarios.kinds import Offload, Parity, Sharded

from ..api.declaration import Declaration
from ..api.job import Subject, Unsupported
from ..api.results import Finding
from ..compare.controls import check_sound
from ..compare.diagnosis import diagnose
from ..compare.patterns import NOT_FINITE
from ..compare.stages import comparison_for, update_error
from ..fixtures.runs import Observation
from ..launch.distributed import observe_on_devices
from ..subjects import device_of
from .memory import SavedTensors, compiled_saving
from .saved import saved_weights, shares_held


def judge_parity(scenario: Parity, subject: Subject, declaration: Declaration, subject_name: str = "") -> Finding:
    run = declaration.applied_to(scenario.run)
    saved, on_xla = SavedTensors(), device_of(subject).startswith("xla")
    is_compiled = on_xla or device_of(subject).startswith("compile")
    with saved.watching() if isinstance(scenario, Offload) and not is_compiled else nullcontext():
        found = observe_on_devices(subject, subject_name, run)

    def beyond_the_update() -> list[Finding]:
        findings = [saved_weights(run, found)] if run.saves else []
        if isinstance(scenario, Sharded):
            findings += shares_held(scenario, found)
        # Only XLA's CPU device tells how much memory a graph works in.
        if isinstance(scenario, Offload) and device_of(subject) != "xla:NEURON":
            findings.append(
                compiled_saving(scenario, run, subject_name, on_xla) if is_compiled else saved.finding(scenario)
            )
        return findings

    return judge_observation(scenario, declaration, found, beyond_the_update)


def judge_observation(
    scenario: Parity, declaration: Declaration, found: Observation, beyond_the_update: Callable[[], list[Finding]]
) -> Finding:
    run = declaration.applied_to(scenario.run)
    is_blind = declaration.micro_batches == "observed" and not all(step.samples for step in found.steps)
    logs_by_micro_batch = bool(scenario.metrics and declaration.conventions.get("metrics_by_micro_batch"))
    if is_blind and depends_on_order(run.options, logs_by_micro_batch):
        raise Unsupported("This depends on the order of the micro-batches, and no samples were reported.")
    comparison = comparison_for(scenario, declaration, found)
    findings = comparison.findings(found)
    if failure := next((finding for finding in findings if finding.excess > 1), None):
        updates = [finding for finding in findings if finding.stage == "update"]
        error = update_error(found, comparison.exact)
        if failure.stage != "masks" and all(finding.excess <= 1 for finding in updates):
            failure.message += " Every update is right all the same, so only what is reported differs."
        elif math.isfinite(error):
            failure.message += f" The update is off by up to {float(f'{100 * error:.3g}'):g}%."
            # One number has no pattern, but the gradient that comes of it may.
            if failure.stage == "loss":
                failure.cause = next(
                    (finding.cause for finding in findings if finding.excess > 1 and finding.cause), ""
                )
        else:
            failure.message += " The update is not finite."
            failure.cause = NOT_FINITE
        failure.details = {"update_error": error if math.isfinite(error) else None}
        diagnose(failure, scenario, declaration, comparison, found)
        return failure

    beyond = beyond_the_update()
    if failure := next((finding for finding in beyond if finding.excess > 1), None):
        return failure

    notes = [check_sound(scenario, declaration, comparison, found), *(finding.message for finding in beyond)]
    if missing := comparison.not_logged(found):
        raise Unsupported(f"All that is logged agrees, but the log has no {', '.join(missing)}.")
    closest = max(findings, key=lambda finding: finding.excess)
    stages = list(dict.fromkeys(each.stage for each in findings + beyond))
    return replace(closest, message=" ".join(filter(None, notes)), cause="", details={"stages": stages})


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
