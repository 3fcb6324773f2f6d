"""grpo-check reports and cleans up, whatever its subject says and however it is ended."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest
from helpers import evidence

from conformance.api.results import NOT_RUN
from conformance.api.settings import Settings
from conformance.harness import runner

REPORTS = ("--json", "a.json", "--html", "a.html", "--junit", "a.xml")
# Its first scenario is at once found wanting. In the second it starts processes, which it lists in a file, and hangs.
HANGS = """
import json, os, subprocess, time
from conformance import Unsupported

class Hangs:
    def train(self, job):
        if job.options["loss_type"] == "dapo":
            raise Unsupported("Not this one.")
        children = [subprocess.Popen(["sleep", "600"], **how).pid for how in ({"start_new_session": True}, {"env": {}})]
        orphan = subprocess.check_output("sleep 600 >/dev/null & echo $!", shell=True)
        with open("pids.new", "w") as file:
            json.dump([os.getpid(), *children, int(orphan)], file)
        os.rename("pids.new", "pids")
        time.sleep(600)
"""
NOISY = r"""
import logging, warnings

TEXT = "\x1b[2J\udcff"

class Noisy:
    def train(self, job):
        warnings.warn(TEXT)
        logging.error(TEXT)
        print("\x1b[2J")
        raise ValueError(f"first {TEXT}{'x' * 10_000_000} last")
"""


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture
def start(tmp_path):
    def run(*arguments, **environment):
        inherited = {name: value for name, value in os.environ.items() if name not in ("PJRT_DEVICE", "USE_TORCH_XLA")}
        command = [Path(sys.executable).with_name("grpo-check"), *arguments]
        how = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "start_new_session": True}
        how["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # A background job has it ignored.
        started.append(subprocess.Popen(command, cwd=tmp_path, env=inherited | environment, **how))
        return started[-1]

    started = []
    yield run
    for process in started:
        process.kill()


@pytest.fixture
def hanging(start, tmp_path):
    """A check whose subject hangs, and the processes that the subject has."""

    def run(workers, *arguments):
        (tmp_path / "hangs.py").write_text(HANGS)
        (tmp_path / "temp").mkdir()
        chosen = "objective/dapo or objective/grpo or objective/bnpo"
        check = start("hangs.py:Hangs", "-k", chosen, "-n", workers, *arguments, TMPDIR=str(tmp_path / "temp"))
        wait_until(lambda: (tmp_path / "pids").exists() or check.poll() is not None)
        processes.extend(map(psutil.Process, json.loads((tmp_path / "pids").read_text())))
        # Under -n 0, a child with no environment has no worker to be found by.
        return check, processes if workers != "0" else processes[1::2]

    processes = []
    yield run
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.parametrize(
    ("number", "send", "workers"),
    [
        (signal.SIGTERM, os.kill, "1"),
        evidence(signal.SIGTERM, os.killpg, "1"),
        evidence(signal.SIGINT, os.killpg, "1"),
        evidence(signal.SIGHUP, os.kill, "0"),
    ],
)
def test_a_signal_leaves_a_report_that_says_it_is_partial(number, send, workers, hanging, start, tmp_path):
    check, processes = hanging(workers, *REPORTS)
    send(check.pid, number)
    output = check.communicate()[0]
    assert check.returncode == 2, output
    report = json.loads((tmp_path / "a.json").read_text())
    found = [(each["status"], each["message"]) for each in report["results"]]
    assert found == [("unsupported", "Not this one."), ("error", NOT_RUN), ("error", NOT_RUN)]
    assert report["stopped_by"] == number.name
    for text in (output, (tmp_path / "a.html").read_text()):
        assert f"This report is partial: the check was stopped by {number.name}" in text
    assert ElementTree.parse(tmp_path / "a.xml").find("testsuite").get("errors") == "2"
    wait_until(lambda: all(map(has_ended, processes)))

    again = start("hangs.py:Hangs", "--baseline", "a.json")
    assert "is partial" in again.communicate()[0]
    assert again.returncode == 2


@pytest.mark.parametrize(("send", "workers"), [(os.kill, "1"), evidence(os.killpg, "1"), evidence(os.kill, "0")])
def test_nothing_outlives_a_check_that_is_killed(send, workers, hanging, tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        check, processes = hanging(workers)
        send(check.pid, signal.SIGKILL)
        wait_until(lambda: all(map(has_ended, processes)) and not list((tmp_path / "temp").glob("grpo-check-*")))
        assert bystander.poll() is None


def test_an_error_in_pytest_midway_stops_the_check_and_keeps_what_was_found(tmp_path):
    def on_result(result):
        found.append(result.status)
        raise RuntimeError("on purpose")

    (tmp_path / "hangs.py").write_text(HANGS)
    found, collector = [], runner.Collector(on_result)
    runner.run(Settings(f"{tmp_path}/hangs.py:Hangs"), "objective/dapo", False, 0, collector)
    assert (found, collector.stopped_by) == (["unsupported"], "an error in pytest (RuntimeError: on purpose)")


def test_any_text_of_a_subjects_gives_a_small_and_valid_report(start, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    check = start("noisy.py:Noisy", "-k", "objective/dapo", *REPORTS)
    output = check.communicate()[0]
    assert "ValueError: first \\x1b[2J\\udcffxxx" in output
    assert "\x1b" not in output
    (result,) = json.loads((tmp_path / "a.json").read_text())["results"]
    assert result["message"].startswith("ValueError: first \x1b[2J\\udcffxxx")
    assert result["message"].endswith("xxx last")
    assert 'noisy.py", line 11' in result["details"]["traceback"]
    # The rest of a report, mostly its coverage, does not depend on the subject's text.
    assert all(sum(map(len, re.findall("x{9,}", (tmp_path / name).read_text()))) < 30_000 for name in REPORTS[1::2])


def test_any_text_in_an_error_on_import_is_shown(start, tmp_path):
    (tmp_path / "broken.py").write_text(r"raise OSError('\x1b[2J\udcff' + 'x' * 10_000_000)")
    check = start("broken.py:Broken", "-k", "objective/dapo")
    output = check.communicate()[0]
    assert output.startswith("grpo-check: The subject 'broken.py:Broken' could not be loaded: OSError: \\x1b[2J\\udcff")
    assert (check.returncode, len(output) < 3000) == (2, True)


@pytest.mark.parametrize(
    ("parent", "device"), [("trl.GRPOTrainer", "cpu"), evidence("neuron_impl.NeuronGRPOTrainer", "xla:CPU")]
)
def test_pjrt_device_moves_only_a_subject_that_is_for_xla(parent, device, start, tmp_path):
    (tmp_path / "mine.py").write_text(f"import {parent.partition('.')[0]}\nclass Mine({parent}): pass\n")
    check = start("mine.py:Mine", "-k", "objective/dapo", PJRT_DEVICE="CPU")
    output = check.communicate()[0]
    assert check.returncode == 0, output
    assert f"mine.py:Mine on {device} " in output
