"""Running the catalogue under pytest, isolated from any pytest settings of the folder that it is run in."""

import contextlib
import io
import json
import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pytest

from ..api.lookup import scenario_ids
from ..api.results import CannotRun, Result
from ..api.settings import Settings, environment
from ..api.text import storable
from ..launch.reaper import end_processes, reaping
from ..launch.timeout import result_of_death
from ..private.pytest import stop_workers
from .plugin import scenario_id

ITEMS = Path(__file__).with_name("items.py")
# A subject that hangs or dies this often with no other result between is not tried further.
DEATHS_IN_A_ROW = 3
FOR_A_DEVICE = {
    # A worker that loaded TorchNeuron could open a core, and would keep it. Each run has processes of its own.
    "neuron": {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
    "cuda": {"TRITON_F32_DEFAULT": "ieee"},  # Triton would round fp32 to TF32 where the suite cannot see it.
}
COLLECTION_OUTPUT = re.compile(r"::test_it\[|tests? collected in")


@dataclass(eq=False)
class Collector:
    on_result: Callable[[Result], None] = lambda result: None
    on_subject: Callable[..., None] = lambda **description: None
    cannot_run: str = ""
    selected: list[str] = field(default_factory=list)
    scratch: Path = Path()
    time_limit: float = 0
    deaths: int = 0
    has_reports: bool = False
    stopped_by: str = ""  # Why some scenarios may not have run
    is_signalled: bool = False
    is_running: bool = False
    config: pytest.Config = field(init=False)

    def on_signal(self, name: str) -> None:
        self.stopped_by, self.is_signalled = name, True
        self.stop_if_signalled()

    def stop_if_signalled(self) -> None:
        if self.is_signalled and self.is_running:
            raise KeyboardInterrupt

    def pytest_keyboard_interrupt(self) -> None:
        self.stopped_by = self.stopped_by or "an interrupt"
        if self.is_running:
            end_processes(self.scratch)  # Or xdist would wait for each worker's scenario

    def pytest_configure(self, config: pytest.Config) -> None:
        self.config = config

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.selected = [scenario_id(item.nodeid) for item in session.items]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.stop_if_signalled()  # The subject may have caught the interrupt, or died of the same signal.
        properties: dict[str, Any] = storable(dict(report.user_properties))
        self.has_reports = True
        found = properties.get("result")
        if "subject" in properties:
            self.on_subject(**properties["subject"])
        if "cannot_run" in properties:
            self.cannot_run = properties["cannot_run"]
        elif report.when == "call" and found:
            result = Result(**found)
            if result.stage == "run" or result.status == "error":
                result.details["output"] = storable((report.capstdout + report.capstderr)[-4000:])
            self.deaths = 0 if result.status != "unsupported" else self.deaths
            self.on_result(result)
        elif report.failed:
            for path in self.scratch.glob("subject-*.json"):
                with contextlib.suppress(ValueError):  # Another worker may be writing it.
                    self.on_subject(**storable(json.loads(path.read_text())))
            self.on_result(result_of_death(self.scratch, scenario_id(report.nodeid), self.time_limit))
            self.deaths += 1
            if self.deaths >= DEATHS_IN_A_ROW:
                self.stopped_by = f"{DEATHS_IN_A_ROW} deaths or hangs in a row"
                stop_workers(self.config, self.stopped_by)


def call_pytest(collector: Collector, expression: str | None, full: bool, *extra: str) -> None:
    arguments = [str(ITEMS), "-c", os.devnull, f"--rootdir={ITEMS.parent}", "--noconftest", "--import-mode=importlib"]
    arguments += ["-p", "conformance.harness.plugin", "-p", "xdist.plugin", "-p", "no:cacheprovider"]
    arguments += ["--assert=plain", "-q"]
    arguments += [*(["--full"] if full else []), *(["-k", f" {expression}"] if expression else []), *extra]
    isolated = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    output = io.StringIO()
    with environment(isolated), contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = pytest.main(arguments, plugins=[collector])
    if collector.cannot_run:
        raise CannotRun(collector.cannot_run)
    if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
        lines = [line for line in output.getvalue().splitlines() if not COLLECTION_OUTPUT.search(line)]
        if not collector.has_reports:
            raise CannotRun("\n".join(lines).strip().removeprefix("ERROR: "))
        reasons = [line.removeprefix("INTERNALERROR> ") for line in lines if line.startswith("INTERNALERROR> ")]
        collector.stopped_by = f"an error in pytest ({''.join(reasons[-1:])})"  # What has been found is kept.


def select(expression: str | None, full: bool, settings: Settings | None = None) -> list[str]:
    collector = Collector()
    with environment((settings or Settings()).as_environment()):
        call_pytest(collector, expression, full, "--collect-only")
    if collector.stopped_by and not collector.selected:
        raise CannotRun("The check was interrupted before it began.")
    if not collector.selected:
        more = "" if full else " Some run only with --full."
        raise CannotRun(f"No scenario matches -k {expression!r}. `grpo-check --list` shows them all.{more}")
    return collector.selected


def run(settings: Settings, expression: str | None, full: bool, workers: int, collector: Collector) -> None:
    """Only the workers load the subject, since importing its libraries takes longer than a scenario does."""
    with (
        tempfile.TemporaryDirectory(prefix="grpo-check-", ignore_cleanup_errors=True) as scratch,
        reaping(Path(scratch)) as mark,
    ):
        collector.scratch, collector.time_limit = Path(scratch), settings.time_limit
        # The models are tiny, so more threads in a worker would only fight the other workers.
        variables = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", **FOR_A_DEVICE.get(settings.device, {})}
        if settings.gpus:  # Shown several, transformers would use DataParallel, which TRL refuses.
            variables["CUDA_VISIBLE_DEVICES"] = settings.gpus.partition(",")[0]
        # Even one worker is a separate process, so that a subject which hangs or crashes cannot end the check.
        in_workers = [
            "-n",
            str(workers),
            "--dist=worksteal",
            f"--max-worker-restart={len(scenario_ids(settings, full))}",
        ]
        with environment(variables | mark | replace(settings, scratch=scratch).as_environment()):
            try:
                collector.is_running = True
                collector.stop_if_signalled()
                call_pytest(collector, expression, full, *(in_workers if workers else []))
            except KeyboardInterrupt:  # pytest catches one only while its session runs.
                pass
            finally:
                collector.is_running = False
