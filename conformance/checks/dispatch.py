"""From a scenario and a subject to a result."""

import math
import time
import traceback
from dataclasses import replace
from fnmatch import fnmatch

from scenarios.kinds import AheadOfTime, Compilable, Distribution, Graphs, Parity, Refusal, Scenario, Sync

from ..api.declaration import declaration_of
from ..api.job import Subject, Unsupported
from ..api.results import Crash, Finding, Mismatch, Result, ScenarioError
from ..launch.distributed import COMPILE_SECONDS
from ..subjects import NOT_APPLICABLE, device_of
from ..subjects.functions import FunctionsSubject
from .graphs import judge_graphs
from .parity import judge_parity
from .sampling import judge_distribution
from .trainium import judge_ahead_of_time, judge_compilable
from .weight_sync import judge_refusal, judge_sync


def judge(scenario: Scenario, subject: Subject, subject_name: str = "") -> Result:
    """`subject_name` is what another process can load the subject by."""
    started = time.perf_counter()
    COMPILE_SECONDS.clear()
    try:
        finding = find(scenario, subject, subject_name)
        # JSON has no NaN, and the message says what happened.
        error = finding.error if finding.error is None or math.isfinite(finding.error) else None
        status = "fail" if finding.excess > 1 else "pass"
        result = Result(scenario.id, status, finding.stage, error, finding.bound, finding.message)
        result.details, result.cause = finding.details, finding.cause
    except Mismatch as mismatch:
        result = Result(scenario.id, "fail", mismatch.stage, message=str(mismatch), cause=mismatch.cause)
    except Unsupported as reason:
        excused = any(fnmatch(scenario.id, pattern) for pattern in NOT_APPLICABLE.get(subject_name, ["*"]))
        result = Result(scenario.id, "unsupported" if excused else "fail", message=str(reason))
    except Crash as crash:
        details = {"traceback": crash.traceback, "ended_by": crash.ended_by}
        result = Result(scenario.id, "error", "run", message=str(crash), details=details)
    except ScenarioError as error:
        result = Result(scenario.id, "error", message=str(error), details={"traceback": error.traceback})
    except Exception as error:
        message = f"The suite raised {type(error).__name__}: {error}"
        result = Result(scenario.id, "error", message=message, details={"traceback": traceback.format_exc()})
    if (known := getattr(subject, "inherited_failures", {}).get(scenario.id)) and known.covers(result):
        result.cause = f"{result.cause} This release of TRL is known to fail here (--known trl): {known.reason}".strip()
    if COMPILE_SECONDS:
        result.details = result.details | {"compile_seconds": list(COMPILE_SECONDS)}
    result.seconds = round(time.perf_counter() - started, 2)
    return result


def find(scenario: Scenario, subject: Subject, subject_name: str) -> Finding:
    if isinstance(subject, FunctionsSubject):
        if scenario.function not in subject.names:
            raise Unsupported(f"This needs {f'`{scenario.function}`' if scenario.function else 'the whole trainer'}.")
        subject = subject.only(scenario.function)
    declaration = declaration_of(subject)
    if lacking := sorted(scenario.run.needs - set(declaration.supports)):
        raise Unsupported(f"The subject does not support {' or '.join(map(repr, lacking))}.")
    if scenario.run.as_neuron and not device_of(subject).startswith("xla"):
        raise Unsupported("Only a subject on XLA can be run as Neuron runs it.")
    if scenario.run.devices not in getattr(subject, "world_sizes", [scenario.run.devices]):
        raise Unsupported(f"AWS documents no run on {scenario.run.devices} cores of one trn1 host.")
    if isinstance(scenario, Compilable):
        return judge_compilable(scenario, subject, subject_name)
    if isinstance(scenario, AheadOfTime):
        return judge_ahead_of_time(scenario, subject, subject_name)
    if isinstance(scenario, Sync):
        return judge_sync(scenario, subject, declaration, subject_name)
    if isinstance(scenario, Refusal):
        return judge_refusal(replace(scenario, run=declaration.applied_to(scenario.run)), subject, subject_name)
    if isinstance(scenario, Parity):
        return judge_parity(scenario, subject, declaration, subject_name)
    if isinstance(scenario, Distribution):
        return judge_distribution(replace(scenario, run=declaration.applied_to(scenario.run)), subject, subject_name)
    assert isinstance(scenario, Graphs)
    return judge_graphs(scenario, subject, subject_name)
