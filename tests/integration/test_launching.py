"""Calling a function in new processes: whose error is raised, and that nothing is left running."""

import os
import signal
import time

import psutil
import pytest

from conformance.api.results import DEATH, Crash
from conformance.api.settings import Settings, environment
from conformance.launch.processes import run_in_processes

RANKS = [{"RANK": "0"}, {"RANK": "1"}]


def surroundings():
    return os.environ["RANK"], os.environ.get("UNWANTED"), Settings.current().compiler


def test_each_process_has_its_variables_and_the_settings():
    with environment({"UNWANTED": "1", **Settings(compiler="eager").as_environment()}):
        found = run_in_processes(surroundings, (), [RANKS[0], RANKS[1] | {"UNWANTED": None}])
    assert found == [("0", "1", "eager"), ("1", None, "eager")]
    assert Settings.current() == Settings()


def rank_1_fails_while_rank_0_hangs(how, pid_file):
    if os.environ["RANK"] == "0":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        pid_file.with_suffix(".new").write_text(str(os.getpid()))
        pid_file.with_suffix(".new").rename(pid_file)
        time.sleep(600)
    while not pid_file.exists():
        time.sleep(0.01)
    if how == "raises":
        raise KeyError("on purpose")
    if how == "is killed":
        os.kill(os.getpid(), signal.SIGKILL)
    return lambda: "This does not pickle."


@pytest.mark.parametrize(
    ("how", "ended_by", "text"),
    [("raises", "KeyError", "on purpose"), ("is killed", DEATH, "Process 1 ended"), ("returns", DEATH, "pickle")],
)
def test_the_rank_that_failed_is_blamed_and_the_other_is_stopped(how, ended_by, text, tmp_path, monkeypatch):
    monkeypatch.setattr("conformance.launch.processes.TIME_TO_FOLLOW", 0.1)
    with pytest.raises(Crash) as caught:
        run_in_processes(rank_1_fails_while_rank_0_hangs, (how, tmp_path / "pid"), RANKS)
    assert caught.value.ended_by == ended_by
    assert text in f"{caught.value} {caught.value.traceback}"
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))
