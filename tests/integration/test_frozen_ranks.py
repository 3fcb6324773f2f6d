"""A rank that is frozen is named, and one that is only slow is not. Hosts are emulated, by renaming this one."""

import ctypes
import io
import os
import re
import signal
import sys
import threading
import time

import psutil
import pytest
from helpers import evidence, neuron_trainer, reference_trainer, varied
from on_ranks import on_ranks, rank

from conformance.api.results import Crash
from grpo_runtime import watchdog
from neuron_impl.parallel import heartbeat

SILENCE = 2


def train_with(build, hosts, in_reward):
    def reward(trainer_state, **arguments):
        if trainer_state.global_step == 1:
            in_reward()
        return varied(**arguments)

    watchdog.process_space = lambda: f"host {hosts[rank()]}"
    trainer = build({"per_device_train_batch_size": 4}, reward)
    trainer.train()
    return trainer.state.global_step


def stays_frozen(hosts, frozen):
    def freeze():
        watchdog.SILENCE, heartbeat.GRACE = SILENCE, 1
        if rank() == frozen:
            os.kill(os.getpid(), signal.SIGSTOP)

    train_with(neuron_trainer, hosts, freeze)


@pytest.mark.parametrize(
    ("hosts", "frozen", "message"),
    [
        ("aa", 0, "Rank 0 is frozen: a signal has stopped process"),  # And the store with it
        evidence("aa", 1, "Rank 1 is frozen: a signal has stopped process"),
        ("ab", 0, "Rank 0 has died or frozen: .* has not answered for 2 s"),
        evidence("abb", 1, "Rank 1 is frozen: a signal has stopped process"),
    ],
)
def test_the_static_shape_trainer_ends_with_the_name_of_a_frozen_rank(hosts, frozen, message, capsys, monkeypatch):
    monkeypatch.setattr("conformance.launch.processes.TIME_TO_FOLLOW", 0)
    with pytest.raises(Crash, match="ended with status 1"):
        on_ranks(len(hosts), stays_frozen, hosts, frozen)
    assert re.search(rf"Rank \d is stopping. {message}", capsys.readouterr().out)


def is_resumed_once_named(build, hosts, folder):
    """Rank 1 freezes, and rank 0 resumes it when it has warned."""

    def resume():
        while "Rank 1" not in sys.stderr.getvalue():
            time.sleep(0.1)
        psutil.Process(int((folder / "pid").read_text())).resume()

    def freeze():
        watchdog.PAUSE = 1
        if hosts == "ab":
            watchdog.SILENCE = SILENCE
        if rank() == 0:
            threading.Thread(target=resume, daemon=True).start()
        if rank() == 1:
            (folder / "pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGSTOP)

    sys.stderr = io.StringIO()
    signal.alarm(200)  # Without a warning, the ranks would wait for half an hour.
    return train_with(build, hosts, freeze), sys.stderr.getvalue()


@pytest.mark.parametrize(
    ("build", "hosts", "message"),
    [
        (reference_trainer, "abb", "Rank 1 is frozen: .* `kill -CONT {pid}` resumes it.\n"),
        evidence(reference_trainer, "aa", "Rank 1 is frozen: .* `kill -CONT {pid}` resumes it.\n"),
        evidence(reference_trainer, "ab", "Rank 1 has died or frozen"),
        (neuron_trainer, "aa", "Rank 1 is frozen: .* `kill -CONT {pid}` resumes it. The run ends if"),
    ],
)
def test_a_frozen_rank_is_named_once_and_can_be_resumed(build, hosts, message, tmp_path):
    steps, said = zip(*on_ranks(len(hosts), is_resumed_once_named, build, hosts, tmp_path), strict=True)
    assert set(steps) == {2}
    assert len(re.findall("Rank 0 warns: " + message.format(pid=(tmp_path / "pid").read_text()), said[0])) == 1


def is_slow(build, hosts):
    def hold_the_gil():
        watchdog.SILENCE, watchdog.PAUSE, heartbeat.GRACE = 2 * SILENCE, 1, 0
        if rank() == 1:
            ctypes.PyDLL(None).sleep(3 * SILENCE)  # As a compiler may

    return train_with(build, hosts, hold_the_gil)


@pytest.mark.parametrize(
    ("build", "hosts"), [(neuron_trainer, "abb"), evidence(neuron_trainer, "aa"), evidence(reference_trainer, "abb")]
)
def test_a_slow_rank_is_no_alarm(build, hosts, capsys):
    assert set(on_ranks(len(hosts), is_slow, build, hosts)) == {2}
    assert "warns" not in capsys.readouterr().out
