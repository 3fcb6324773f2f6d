"""From a scenario and a subject to a result."""

import math
import time
import traceback
from fnmatch import fnmatch

from scenarios.kinds import Distribution, Graphs, Parity, Scenario

from .distribution import judge_distribution
from .graphs import judge_graphs
from .interface import Subject, Unsupported
from .parity import judge_parity
from .results import Finding, Mismatch, Result, ScenarioError
from .subjects import NOT_APPLICABLE, device_of


def judge(scenario: Scenario, subject: Subject, subject_name: str = "") -> Result:
    """`subject_name` is what another process can load the subject by."""
    started = time.perf_counter()
    try:
        finding = find(scenario, subject, subject_name)
        # JSON has no NaN, and the message says what happened.
        error = finding.error if finding.error is None or math.isfinite(finding.error) else None
        status = "fail" if finding.excess > 1 else "pass"
        result = Result(
            scenario.id, status, finding.stage, error, finding.bound, finding.message, details=finding.details
        )
    except Mismatch as mismatch:
        result = Result(scenario.id, "fail", mismatch.stage, message=str(mismatch))
    except Unsupported as reason:
        excused = any(fnmatch(scenario.id, pattern) for pattern in NOT_APPLICABLE.get(subject_name, ["*"]))
        result = Result(scenario.id, "unsupported" if excused else "fail", message=str(reason))
    except ScenarioError as error:
        result = Result(scenario.id, "error", message=str(error))
    except Exception as error:
        traceback.print_exc()
        result = Result(scenario.id, "error", message=f"The suite raised {type(error).__name__}: {error}")
    result.seconds = round(time.perf_counter() - started, 2)
    return result


def find(scenario: Scenario, subject: Subject, subject_name: str) -> Finding:
    if isinstance(scenario, Parity):
        return judge_parity(scenario, subject)
    if isinstance(scenario, Distribution):
        return judge_distribution(scenario, subject)
    assert isinstance(scenario, Graphs)
    return judge_graphs(scenario, subject_name, device_of(subject))
