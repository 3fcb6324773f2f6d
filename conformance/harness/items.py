"""The one pytest test, which `plugin` runs for each scenario."""

import gc
import json
import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict
from functools import cache
from pathlib import Path

import pytest

from scenarios.kinds import Scenario

from ..api.results import CannotRun
from ..api.settings import Settings
from ..launch.timeout import time_limited
from ..private.pytest import is_worker
from ..subjects import load_subject

LEAST_TIME_TO_IMPORT = 60


@cache
def spare_from_collection() -> None:
    """accelerate collects garbage in every run, and would walk the libraries' million objects each time."""
    gc.freeze()


def test_it(scenario: Scenario, request: pytest.FixtureRequest) -> None:
    settings = Settings.current()
    # Only a worker can be ended and replaced. Under `-n 0` this is the command itself.
    scratch = Path(settings.scratch) if settings.scratch and is_worker(request.config) else None

    def within(seconds: float) -> AbstractContextManager[None]:
        return time_limited(scratch, scenario.id, seconds) if scratch else nullcontext()

    with within(settings.time_limit and max(settings.time_limit, LEAST_TIME_TO_IMPORT)):
        try:
            subject = load_subject(settings.subject)
        except CannotRun as error:
            request.node.user_properties.append(("cannot_run", str(error)))
            request.session.shouldstop = "The subject could not be loaded."
            raise
        # Only now, as loading the subject sets the environment that transformers reads on import.
        from ..checks.dispatch import judge
        from ..subjects.loaded import LoadedSubject

        spare_from_collection()
        request.node.user_properties.append(("subject", description := LoadedSubject.of(subject).described()))
        if scratch:  # A worker that dies reports nothing.
            (scratch / f"subject-{os.getpid()}.json").write_text(json.dumps(description))
    with within(settings.time_limit):
        result = judge(scenario, subject, settings.subject)
    request.node.user_properties.append(("result", asdict(result)))
    if result.status == "unsupported":
        pytest.skip(result.message)
    if result.status != "pass":
        pytest.fail(result.message, pytrace=False)
