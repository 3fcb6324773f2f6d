"""Whether a scenario catches a fork, decided faster than by a whole judgement, for thousands of pairs."""

import gc
import os
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import cache
from multiprocessing import get_context
from typing import Any, TypeGuard

from tqdm import tqdm

from conformance.api.declaration import Declaration
from conformance.api.job import Job
from conformance.api.loading import wrapped
from conformance.api.results import Crash, Mismatch, ScenarioError
from conformance.checks.dispatch import judge
from conformance.compare.stages import Comparison, comparison_for
from conformance.fixtures.observation import Observation
from conformance.fixtures.runs import observe, pristine_model
from conformance.oracle import load as oracle
from conformance.subjects.reference import ReferenceSubject
from scenarios import CATALOGUE
from scenarios.kinds import Parity, Scenario

from .forks import name_of

SLOW = ("logprobs/long-completions", "logprobs/large-vocabulary", "logprobs/long-and-large")


def is_quick(scenario: Scenario) -> TypeGuard[Parity]:
    """Whether it takes one process, and asks for no more than a right update."""
    return type(scenario) is Parity and not scenario.run.saves and not scenario.run.as_neuron


QUICK = [name for name, each in CATALOGUE.items() if is_quick(each) and name not in SLOW]


class Fork(ReferenceSubject):
    def load_model(self, job: Job) -> Any:
        return wrapped(deepcopy(pristine_model(job)), job.wrappers)


def catches(scenario_id: str, fork: Fork) -> bool:
    scenario = CATALOGUE[scenario_id]
    if not is_quick(scenario):
        result = judge(scenario, fork, name_of(fork))
        return result.status == "fail" or result.stage == "run"
    try:
        found = observe(fork, scenario.run)
        summaries, sound, comparison = summaries_of(found), *without_fault(scenario_id)
        if summaries == sound:
            return False
        # Up to the first step that differs, the oracle has followed the same weights as it did without the fault.
        step = next(index for index, each in enumerate(summaries) if each != sound[index])
        if not scenario.run.options["shuffle_dataset"] and fails_at(step, found, comparison):
            return True
        return any(finding.excess > 1 for finding in comparison_for(scenario, Declaration(), found).findings(found))
    except (Crash, Mismatch, ScenarioError):  # The last, if the fork's weights make the oracle overflow
        return True


def fails_at(step: int, found: Observation, comparison: Comparison) -> bool:
    return any(finding.stage == "update" and finding.excess > 1 for finding in comparison.of_step(found, step))


def summaries_of(found: Observation) -> list[str]:
    """Equal for two steps that are the same bit for bit."""
    return [
        repr(([hash(value.numpy().tobytes()) for value in step.weights.values()], rewarded, step.log, step.samples))
        for step, rewarded in zip(found.steps, found.rewarded, strict=False)
    ]


@cache
def without_fault(scenario_id: str) -> tuple[list[str], Comparison]:
    scenario = CATALOGUE[scenario_id]
    assert is_quick(scenario)
    found = observe(Fork(oracle.package().GRPOTrainer), scenario.run)
    return summaries_of(found), comparison_for(scenario, Declaration(), found)


def on_every_core(function: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    os.environ.update(OMP_NUM_THREADS="1", USE_TORCH_XLA="0", HF_HUB_DISABLE_PROGRESS_BARS="1")
    with ProcessPoolExecutor(mp_context=get_context("spawn"), initializer=start_worker) as pool:
        return list(tqdm(pool.map(function, items), total=len(items)))


def start_worker() -> None:
    warnings.simplefilter("ignore")
    gc.freeze()  # The libraries' million objects, which each full collection would walk
