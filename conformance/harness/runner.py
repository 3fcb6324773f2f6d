"""Running the catalogue under pytest, apart from any pytest settings of the folder that it is run in."""

import contextlib
import io
import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

import pytest

from scenarios import CATALOGUE

from ..api.results import CannotRun, Result
from ..api.settings import SCRATCH_VARIABLE
from ..fixtures.vllm.remote import URL_VARIABLE
from ..launch.timeout import result_of_death
from .plugin import scenario_id

ITEMS = Path(__file__).with_name("items.py")
# A subject that hangs or dies this often with no other result between is not tried further.
DEATHS_IN_A_ROW = 3
PYTESTS_OWN = re.compile(r"::test_it\[|tests? collected in")


@dataclass(eq=False)
class Collector:
    on_result: Callable[[Result], None] = lambda result: None
    on_subject: Callable[..., None] = lambda **description: None
    cannot_run: str = ""
    selected: list[str] = field(default_factory=list)
    traces: Path = Path()
    time_limit: float = 0
    deaths: int = 0
    config: Any = None

    def pytest_configure(self, config: pytest.Config) -> None:
        self.config = config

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
            self.deaths = 0 if result.status != "unsupported" else self.deaths
            self.on_result(result)
        elif report.failed:
            for path in self.traces.glob("subject-*.json"):
                with contextlib.suppress(ValueError):  # Another worker may be writing it.
                    self.on_subject(**json.loads(path.read_text()))
            self.on_result(result_of_death(self.traces, scenario_id(report.nodeid), self.time_limit))
            self.deaths += 1
            if self.deaths >= DEATHS_IN_A_ROW and (workers := self.config.pluginmanager.get_plugin("dsession")):
                workers.shouldstop = "The subject keeps hanging or dying."


def call_pytest(collector: Collector, expression: str | None, full: bool, *extra: str) -> None:
    arguments = [str(ITEMS), "-c", os.devnull, f"--rootdir={ITEMS.parent}", "--noconftest", "--import-mode=importlib"]
    arguments += [
        "-p",
        "conformance.harness.plugin",
        "-p",
        "xdist.plugin",
        "-p",
        "no:cacheprovider",
        "--assert=plain",
        "-q",
    ]
    arguments += [*(["--full"] if full else []), *(["-k", f" {expression}"] if expression else []), *extra]
    isolated = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    output = io.StringIO()
    with patch.dict(os.environ, isolated), contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = pytest.main(arguments, plugins=[collector])
    if collector.cannot_run:
        raise CannotRun(collector.cannot_run)
    if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
        lines = [line for line in output.getvalue().splitlines() if not PYTESTS_OWN.search(line)]
        raise CannotRun("\n".join(lines).strip().removeprefix("ERROR: "))


def select(expression: str | None, full: bool) -> list[str]:
    collector = Collector()
    call_pytest(collector, expression, full, "--collect-only")
    if not collector.selected:
        more = "" if full else " Some run only with --full."
        raise CannotRun(f"No scenario matches -k {expression!r}. `grpo-check --list` shows them all.{more}")
    return collector.selected


def run(
    subject: str, expression: str | None, full: bool, workers: int, collector: Collector, vllm_url: str | None = None
) -> None:
    """Only the workers load the subject, since importing its libraries takes longer than a scenario does."""
    with tempfile.TemporaryDirectory(prefix="grpo-check-", ignore_cleanup_errors=True) as scratch:
        collector.traces = Path(scratch)
        # The models are tiny, so more threads in a worker would only fight the other workers.
        environment = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", SCRATCH_VARIABLE: scratch}
        environment[URL_VARIABLE] = vllm_url or ""
        # Even one worker is a process of its own, so that a subject which hangs or crashes cannot end the check.
        apart = ["-n", str(workers), "--dist=worksteal", f"--max-worker-restart={len(CATALOGUE)}"]
        apart += [f"--traces={scratch}", f"--time-limit={collector.time_limit}"]
        with patch.dict(os.environ, environment):
            call_pytest(collector, expression, full, f"--subject={subject}", *(apart if workers else []))
