"""The process that `reward_timeout` gives a reward function does not outlive the trainer."""

import json
import math
import os
import signal
import subprocess
import time
from contextlib import suppress

import psutil

from grpo_runtime.rewards.worker import Worker, fork


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)


def test_a_killed_trainer_leaves_no_worker_and_nothing_that_it_started(tmp_path):
    def hangs(_):
        started = [subprocess.Popen(["sleep", "600"], start_new_session=own).pid for own in (False, True)]
        (tmp_path / "unfinished").write_text(json.dumps([os.getpid(), *started]))
        (tmp_path / "unfinished").rename(tmp_path / "pids")
        math.factorial(10**9)  # One call into C, during which no thread of the worker runs

    def train():
        worker = Worker(hangs, 600)
        worker.submit(None)
        worker.result()

    trainer = fork(train)
    wait_until((tmp_path / "pids").exists)
    left = psutil.Process(trainer).children(recursive=True)
    os.kill(trainer, signal.SIGKILL)
    os.waitpid(trainer, 0)
    wait_until(lambda: not any(map(is_running, left)))
    survivors = list(filter(is_running, left))
    for process in survivors:
        process.kill()
    assert set(json.loads((tmp_path / "pids").read_text())) <= {process.pid for process in left}
    assert not survivors
