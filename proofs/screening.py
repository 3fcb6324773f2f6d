"""Whether a scenario catches a fork, decided faster than by a whole judgement, for thousands of pairs."""

import os
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from functools import cache
from multiprocessing import get_context
from typing import Any, TypeGuard

from conformance import oracle
from conformance.declaration import Declaration
from conformance.interface import Job
from conformance.judging import judge
from conformance.models import wrapped
from conformance.results import Crash, Mismatch, ScenarioError
from conformance.running import Observation, observe, pristine_model
from conformance.stages import comparison_for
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
        if summary(found) == summary_without_fault(scenario_id):
            return False
        return any(finding.excess > 1 for finding in comparison_for(scenario, Declaration(), found).findings(found))
    except (Crash, Mismatch, ScenarioError):  # The last, if the fork's weights make the oracle overflow
        return True


def summary(found: Observation) -> str:
    """Equal for two runs that are the same bit for bit."""
    weights = [hash(value.numpy().tobytes()) for step in found.steps for value in step.weights.values()]
    return repr((weights, found.rewarded, [(step.log, step.samples) for step in found.steps]))


@cache
def summary_without_fault(scenario_id: str) -> str:
    return summary(observe(Fork(oracle.package().GRPOTrainer), CATALOGUE[scenario_id].run))


def on_every_core(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    os.environ.update(OMP_NUM_THREADS="1", USE_TORCH_XLA="0", HF_HUB_DISABLE_PROGRESS_BARS="1")
    with ProcessPoolExecutor(
        mp_context=get_context("spawn"), initializer=warnings.simplefilter, initargs=("ignore",)
    ) as pool:
        return list(pool.map(function, items))
