"""Finding what would explain a failure, by having the oracle make the run in other ways."""

import math
from collections.abc import Iterator
from typing import Any

from scenarios.kinds import Parity

from ..api.declaration import Declaration
from ..api.job import Unsupported
from ..api.results import Finding, ScenarioError
from ..fixtures.observation import Observation
from ..oracle.run import by_oracle
from .controls import by_control
from .stages import Comparison, comparison_for, update_error

MATCH = 1e-3  # The error in the update under which a run is taken to be the same as another
Entries = dict[str, Any]


def diagnose(
    failure: Finding, scenario: Parity, declaration: Declaration, comparison: Comparison, found: Observation
) -> None:
    if comparison.precision != "fp32":  # bf16 is too coarse to tell causes apart.
        return
    causes = [failure.cause]
    if convention := passing_convention(failure, scenario, declaration, comparison, found):
        failure.details["convention"] = convention
        causes.append(f"If that is on purpose, declare it: this passes with conformance = {convention!r}.")
    elif update_error(found, comparison.exact) > MATCH:
        causes += list(matching_faults(failure, scenario, declaration, found))[:1]
    failure.cause = " ".join(filter(None, causes))


def matching_faults(failure: Finding, scenario: Parity, declaration: Declaration, found: Observation) -> Iterator[str]:
    run = scenario.same_as or scenario.run
    suspects = {
        f"The update is that of the run with {name}.": lambda each=control: by_control(each, run, declaration, found)
        for name, control in scenario.controls.items()
    }
    if failure.stage == "log-probs" or not found.steps[0].samples:
        for shift, position in {1: "its position", -1: "two positions before it"}.items():
            cause = f"A shift by one token: each is scored by the logits at {position}, and not at the one before it."
            suspects[cause] = lambda each=shift: by_oracle(run, declaration, found, logit_shift=each)
    for cause, make_run in suspects.items():
        try:
            if update_error(found, make_run()) < MATCH:
                yield cause
        except (ScenarioError, Unsupported):
            continue
    if (after := scenario.run.interrupted_after) and failure.message.startswith(f"Step {after + 1}:"):
        yield "The steps before the save are right, so the checkpoint leaves out some of the run's state."


def passing_convention(
    failure: Finding, scenario: Parity, declaration: Declaration, comparison: Comparison, found: Observation
) -> Entries | None:
    """Take from each kind of convention the one that brings the update nearest, and then see if that passes."""
    run = scenario.same_as or scenario.run
    chosen: Entries = {}
    nearest = update_error(found, comparison.exact)
    for candidates in conventions_to_try(failure, declaration, scenario, found):
        best = chosen
        for entries in candidates:
            try:
                error = update_error(found, by_oracle(run, declaration.but(**chosen | entries), found))
            except ScenarioError:
                continue
            if error < nearest / 2:
                best, nearest = chosen | entries, error
        chosen = best
    if not nearest < MATCH:
        return None
    by_micro_batch = not declaration.conventions.get("metrics_by_micro_batch", False)
    for reported in ({}, {"metrics_by_micro_batch": by_micro_batch}, {"logged_loss": "other"}):
        is_broken = "logged_loss" in reported and not all(
            math.isfinite(step.log.get("loss", 0)) for step in found.steps
        )
        if (entries := chosen | reported) and not is_broken:
            findings = comparison_for(scenario, declaration.but(**entries), found).findings(found)
            if not any(finding.fails for finding in findings):
                return entries
    return None


def conventions_to_try(
    failure: Finding, declaration: Declaration, scenario: Parity, found: Observation
) -> Iterator[list[Entries]]:
    """Those with the largest effect come first. Stages that agreed rule some out."""
    run = declaration.applied_to(scenario.run)
    options, samples = run.options, found.steps[0].samples

    def each(name: str, *values: Any) -> list[Entries]:
        return [{name: value} for value in values]

    if samples and options["per_device_train_batch_size"] < len(found.rewarded[0]):
        yield each("micro_batches", "observed")
    if failure.stage in ("masks", "rewards", "log-probs", "metrics"):
        return
    advantages_may_differ = failure.stage == "advantages" or not samples or samples[0].advantage is None
    if options["mask_truncated_completions"]:
        yield each("truncated_in_baseline", False, True)
        yield each("empty_in_mean", False, True)
    if advantages_may_differ:
        yield each("std_correction", 0, 1)
    if options["beta"] and run.algorithm == "grpo":
        estimators = each("kl_estimator", "k3", "k2", "k1", "abs")
        estimators += each("kl_clamp", 10.0, 20.0, 5.0) + each("kl_log_ratio_clamp", 20.0, 10.0, 5.0)
        if "use_bias_correction_kl" not in run.pinned:
            other = {"options": {"use_bias_correction_kl": not options["use_bias_correction_kl"]}}
            estimators += [other, *(entries | other for entries in estimators)]
        yield estimators
    if advantages_may_differ:
        # Together, since where the spread is tiny neither comes near by itself
        epsilons = each("std_epsilon", 1e-6, 1e-8, 0.0, 1e-5, 1e-4)
        yield epsilons + [entries | {"std_correction": 0} for entries in epsilons]
