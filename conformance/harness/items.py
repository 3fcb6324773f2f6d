"""The one pytest test, which `plugin` runs for each scenario."""

import json
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from pathlib import Path

import pytest

from scenarios.kinds import Scenario

from ..api.results import CannotRun
from ..launch.timeout import watched
from ..subjects import described, load_subject

LEAST_TIME_TO_IMPORT = 60


def test_it(scenario: Scenario, request: pytest.FixtureRequest) -> None:
    name, traces, seconds = map(request.config.getoption, ("subject", "traces", "time_limit"))

    def within(limit: float) -> AbstractContextManager[None]:
        return watched(Path(traces), scenario.id, limit) if traces else nullcontext()

    with within(seconds and max(seconds, LEAST_TIME_TO_IMPORT)):
        try:
            subject = load_subject(name)
        except CannotRun as error:
            request.node.user_properties.append(("cannot_run", str(error)))
            request.session.shouldstop = str(error)
            raise
        request.node.user_properties.append(("subject", description := described(subject)))
        if traces:  # A worker that dies reports nothing.
            Path(traces, f"subject-{os.getpid()}.json").write_text(json.dumps(description))
        # Only now, as loading the subject sets the environment that transformers reads on import.
        from ..checks.dispatch import judge
    with within(seconds):
        result = judge(scenario, subject, name)
    request.node.user_properties.append(("result", asdict(result)))
    if result.status == "unsupported":
        pytest.skip(result.message)
    if result.status != "pass":
        pytest.fail(result.message, pytrace=False)
