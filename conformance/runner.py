"""Running the catalogue under pytest, apart from any pytest settings of the folder that it is run in."""

import contextlib
import io
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pytest

from .plugin import scenario_id
from .results import CannotRun, Result

ITEMS = Path(__file__).with_name("items.py")


@dataclass(eq=False)
class Collector:
    on_result: Callable[[Result], None] = lambda result: None
    on_subject: Callable[..., None] = lambda device, path: None
    cannot_run: str = ""
    selected: list[str] = field(default_factory=list)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.selected = [scenario_id(item.nodeid) for item in session.items]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        properties: dict[str, Any] = dict(report.user_properties)
        found = properties.get("result")
        if "subject" in properties:
            self.on_subject(**properties["subject"])
        if "cannot_run" in properties:
            self.cannot_run = properties["cannot_run"]
        elif report.when == "call" and found:
            result = Result(**found)
            if result.stage == "run" or result.status == "error":
                result.details["output"] = (report.capstdout + report.capstderr)[-4000:]
            self.on_result(result)
        elif report.failed:  # A worker died, say.
            self.on_result(Result(scenario_id(report.nodeid), "error", message=report.longreprtext[-400:]))


def call_pytest(collector: Collector, expression: str | None, full: bool, *extra: str) -> None:
    arguments = [str(ITEMS), "-c", os.devnull, f"--rootdir={ITEMS.parent}", "--noconftest", "--import-mode=importlib"]
    arguments += ["-p", "conformance.plugin", "-p", "xdist.plugin", "-p", "no:cacheprovider", "--assert=plain", "-q"]
    arguments += [*(["--full"] if full else []), *(["-k", f" {expression}"] if expression else []), *extra]
    isolated = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    output = io.StringIO()
    with patch.dict(os.environ, isolated), contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = pytest.main(arguments, plugins=[collector])
    if collector.cannot_run:
        raise CannotRun(collector.cannot_run)
    if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
        raise CannotRun(output.getvalue().strip())


def select(expression: str | None, full: bool) -> list[str]:
    collector = Collector()
    call_pytest(collector, expression, full, "--collect-only")
    if not collector.selected:
        more = "" if full else " Some run only with --full."
        raise CannotRun(f"No scenario matches -k {expression!r}. `grpo-check --list` shows them all.{more}")
    return collector.selected


def run(subject: str, expression: str | None, full: bool, workers: int, collector: Collector) -> None:
    """Only the workers load the subject, since importing its libraries takes longer than a scenario does."""
    # The models are tiny, so more threads in a worker would only fight the other workers.
    with patch.dict(os.environ, {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}):
        # Even one worker is a process of its own, so that a subject which exits or crashes cannot end the check.
        parallel = ["-n", str(workers), "--dist=worksteal"] if workers else []
        call_pytest(collector, expression, full, f"--subject={subject}", *parallel)
