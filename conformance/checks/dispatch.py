"""From a scenario and a subject to a result."""

import math
import time
import traceback
from collections.abc import Callable
from fnmatch import fnmatch
from typing import Any

from scenarios.kinds import AheadOfTime, Compilable, Distribution, Generated, Graphs, Parity, Refusal, Scenario, Sync

from ..api.job import Subject, Unsupported
from ..api.results import Crash, Finding, Mismatch, NotChecked, NotOnThisMachine, Result, ScenarioError, TooCoarse
from ..api.settings import Settings
from ..api.versions import TITLES
from ..launch.distributed import Launcher
from ..subjects import may_leave_out
from ..subjects.functions import FunctionsSubject
from ..subjects.loaded import LoadedSubject
from .evidence import Witness, weigh
from .generated import check_generated
from .graphs import check_graphs
from .parity import check_parity
from .precision import in_precision
from .remedies import remedy_of, reword_for_a_known_trainer
from .sampling import check_distribution
from .trainium import check_ahead_of_time, check_compilable
from .weight_sync import check_refusal, check_sync

CHECKS: dict[type, Callable[[Any, Launcher], Finding]] = {
    Parity: check_parity,
    Generated: check_generated,
    Sync: check_sync,
    Refusal: check_refusal,
    Distribution: check_distribution,
    Graphs: check_graphs,
    Compilable: check_compilable,
    AheadOfTime: check_ahead_of_time,
}


def judge(scenario: Scenario, subject: Subject, subject_name: str = "") -> Result:
    """`subject_name` is what another process can load the subject by."""
    started, launcher = time.perf_counter(), None
    may_decline = any(fnmatch(scenario.id, pattern) for pattern in may_leave_out(subject_name))
    try:
        launcher = Witness(LoadedSubject.of(part_under_test(scenario, subject), subject_name).for_run(scenario.run))
        require_support(scenario, launcher.subject)
        check = next(CHECKS[kind] for kind in type(scenario).__mro__ if kind in CHECKS)
        as_run = in_precision(scenario, launcher.subject.declaration)
        with launcher.watching(as_run):
            result = result_of_finding(scenario, check(as_run, launcher))
        if result.status == "pass":
            result = weigh(result, as_run, launcher)
        elif not isinstance(scenario, Generated) and (unseen := launcher.unseen_stages()):
            result.details["unseen"] = unseen
    except Exception as error:
        result = result_of_error(scenario, error)
        may_decline |= isinstance(error, TooCoarse) and not scenario.run.options["bf16"]
        may_decline |= isinstance(error, NotOnThisMachine)
        may_decline |= isinstance(error, NotChecked) and isinstance(scenario, Generated)
    if result.status == "unsupported" and not may_decline:
        result.status = "fail"
    if (family := str(getattr(subject, "family", ""))) in TITLES:
        reword_for_a_known_trainer(result, TITLES[family])
    if launcher and (known := launcher.subject.inherited_failures.get(scenario.id)) and known.covers(result):
        family = family if family in TITLES else "trl"
        note = f"This release of {TITLES[family]} is known to fail here (--known {family}): {known.reason}"
        result.cause = f"{result.cause} {note}".strip()
    if launcher and launcher.compile_seconds:
        result.details["compile_seconds"] = launcher.compile_seconds
    result.seconds = round(time.perf_counter() - started, 2)
    return result


def part_under_test(scenario: Scenario, subject: Subject) -> Subject:
    if not isinstance(subject, FunctionsSubject):
        return subject
    if scenario.function not in subject.names:
        needed = f"`{scenario.function}`" if scenario.function else "the whole trainer"
        raise NotChecked(f"This needs {needed}.", f"give {needed}")
    return subject.only(scenario.function)


def require_support(scenario: Scenario, subject: LoadedSubject) -> None:
    run, capabilities = scenario.run, subject.capabilities
    if lacking := sorted(run.needs - set(subject.declaration.supports)):
        names = list(map(repr, lacking))
        message = f"The subject does not support {' or '.join(names)}. If it does, list that in `supports`."
        raise NotChecked(message, f"declare support for {' and '.join(names)}")
    is_static_on_neuron = capabilities.on_torch_neuron and (capabilities.static_shapes or capabilities.is_compiled)
    if run.as_neuron and not (capabilities.on_xla or is_static_on_neuron):
        raise NotChecked("Only a subject on XLA or TorchNeuron can be run as Neuron runs it.", "run on XLA")
    if isinstance(scenario, Graphs) and not (capabilities.is_compiled or is_static_on_neuron):
        raise NotChecked("Graphs are counted on XLA devices and under torch.compile only.", "run on XLA")
    if 0 < (count := Settings.current().accelerators) < run.devices:
        raise NotOnThisMachine(f"This takes {run.devices} devices, and the machine has {count}.", "run on more devices")
    if capabilities.world_sizes is not None and run.devices not in capabilities.world_sizes:
        raise NotOnThisMachine(f"AWS documents no run on {run.devices} cores of one host.", "run on XLA's CPU device")
    if getattr(scenario, "trouble", None) and not capabilities.guards_server:
        raise NotChecked("The subject does not say that it guards against a faulty server.", "set guards_server")
    if run.at_defaults and subject.declaration.defaults is None:
        raise NotChecked("The subject does not say what its defaults are.", "declare `defaults`")
    if not isinstance(scenario, Generated) and (reason := capabilities.declines(run)):
        raise Unsupported(reason)
    subject.declaration.require_options(run)


def result_of_finding(scenario: Scenario, finding: Finding) -> Result:
    # JSON has no NaN, and the message says what happened.
    error = finding.error if finding.error is None or math.isfinite(finding.error) else None
    status = "pass" if not finding.fails else "error" if "ended_by" in finding.details else "fail"
    result = Result(scenario.id, status, finding.stage, error, finding.bound, finding.message)
    result.details, result.cause, result.not_checked = finding.details, finding.cause, finding.not_checked
    return result


def result_of_error(scenario: Scenario, error: Exception) -> Result:
    message = str(error)
    match error:
        case Mismatch():
            return Result(scenario.id, "fail", error.stage, message=message, cause=error.cause)
        case Unsupported():
            return Result(scenario.id, "unsupported", message=message, remedy=remedy_of(error))
        case Crash():
            details = {"traceback": error.traceback, "ended_by": error.ended_by}
            return Result(scenario.id, "error", "run", message=message, details=details)
        case ScenarioError():
            return Result(scenario.id, "error", message=message, details={"traceback": error.traceback})
    details = {"traceback": "".join(traceback.format_exception(error))}
    return Result(scenario.id, "error", message=f"The suite raised {type(error).__name__}: {error}", details=details)
