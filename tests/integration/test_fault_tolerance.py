"""A run survives kills, a full disk, damage, signals and errors, and never overwrites another."""

import errno
import json
import math
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from functools import cache

import psutil
import pytest
import torch
from helpers import ROWS, neuron_trainer, reference_trainer, varied, weights_of
from peft import LoraConfig

from conformance.api.results import Crash
from conformance.fixtures.folders import new_folder
from conformance.fixtures.models import build_model
from conformance.launch.processes import run_in_processes
from grpo_runtime.checkpoint import format as storage
from grpo_runtime.checkpoint.claim import LOCK_FILE
from grpo_runtime.checkpoint.folders import CheckpointError
from grpo_runtime.rewards.functions import RewardError
from scenarios.kinds import Model

BOTH = pytest.mark.parametrize("build", [reference_trainer, neuron_trainer])
# An odd step ends in the middle of a rollout.
RUN = {"max_steps": 5, "num_iterations": 2, "beta": 0.1}


def saving(folder, **options):
    return RUN | {"output_dir": str(folder), "save_strategy": "steps", "save_steps": 1} | options


def names_in(folder, pattern="*checkpoint-*"):
    return sorted(path.name for path in folder.glob(pattern))


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    """Drawing one takes longer than these runs do."""
    monkeypatch.setattr("grpo_runtime.monitor.run_log.plot", lambda *_: None)


@cache
def finished_run(build):
    build(saving(folder := new_folder())).train()
    return folder


@cache
def unbroken_weights(build, reward):
    trainer = build(RUN, reward)
    trainer.train()
    return weights_of(trainer.model)


def assert_resumes_as_if_unbroken(build, folder, reward=varied):
    expected, resumed = unbroken_weights(build, reward), build(saving(folder), reward)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights_of(resumed.model), expected)


def strike_third_save(build, folder, how):
    write, calls = storage.save_file, []

    def struck(tensors, path):
        calls.append(path)
        if len(calls) == 3:  # The kernel stops the write part of the way.
            resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL if how == "killed" else signal.SIG_IGN)
        write(tensors, path)

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    storage.save_file = struck
    try:
        build(saving(folder, save_total_limit=1)).train()
    except CheckpointError as error:
        return str(error)


@BOTH
def test_a_kill_during_a_save_leaves_the_last_checkpoint(build, tmp_path):
    with pytest.raises(Crash, match=f"ended with status -{signal.SIGXFSZ.value}"):
        run_in_processes(strike_third_save, (build, tmp_path, "killed"), [{}])
    assert names_in(tmp_path) == ["checkpoint-2", "unfinished-checkpoint-3"]
    assert_resumes_as_if_unbroken(build, tmp_path)
    assert not names_in(tmp_path, "unfinished*")


@BOTH
def test_a_write_that_fails_names_the_last_good_checkpoint(build, tmp_path):
    (message,) = run_in_processes(strike_third_save, (build, tmp_path, "full"), [{}])
    assert f"The last good checkpoint is {tmp_path / 'checkpoint-2'}" in message
    assert names_in(tmp_path) == ["checkpoint-2"]
    assert_resumes_as_if_unbroken(build, tmp_path)


@BOTH
@pytest.mark.parametrize("file", ["run_state.json", "run_state.safetensors", "model.safetensors"])
def test_one_flipped_bit_is_found_and_the_checkpoint_before_is_named(build, file, tmp_path):
    shutil.copytree(finished_run(build), tmp_path, dirs_exist_ok=True)
    path = tmp_path / "checkpoint-5" / file
    data = bytearray(path.read_bytes())
    data[data.index(b'global_step", 5') + 14 if file.endswith("json") else -9] ^= 1
    path.write_bytes(data)
    with pytest.raises(ValueError, match=r"do not match their checksum. The last good checkpoint is .*checkpoint-4"):
        build(saving(tmp_path)).load_checkpoint(path.parent)
    with pytest.warns(UserWarning, match=r"checkpoint-5 cannot be used.*goes on from .*checkpoint-4"):
        assert_resumes_as_if_unbroken(build, tmp_path)


@BOTH
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_stops(build, number, tmp_path):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts a background job with it ignored.

    def reward(trainer_state, **arguments):
        if trainer_state.global_step == 2:
            signal.raise_signal(number)
        return varied(**arguments)

    with pytest.raises(KeyboardInterrupt) as caught:
        build(saving(tmp_path, save_steps=100), reward).train()
    assert caught.value.__notes__ == [f"The run is saved in {tmp_path / 'checkpoint-2'}."]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert_resumes_as_if_unbroken(build, tmp_path)


@BOTH
def test_a_signal_while_the_weights_change_waits_for_the_step(build, tmp_path):
    trainer = build(saving(tmp_path, save_steps=100))
    trainer.optimizer.register_step_post_hook(lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert names_in(tmp_path) == ["checkpoint-1"]
    assert_resumes_as_if_unbroken(build, tmp_path)


@BOTH
def test_an_error_saves_only_a_consistent_state(build, tmp_path):
    def reward(trainer_state, **arguments):
        return varied(**arguments) if trainer_state.global_step < 2 else 1 / 0

    with pytest.raises(RewardError):
        build(saving(tmp_path / "a", save_steps=100), reward).train()
    assert_resumes_as_if_unbroken(build, tmp_path / "a")

    trainer = build(saving(tmp_path / "b", save_steps=100))
    trainer.optimizer.register_step_post_hook(lambda *_: 1 / (1 - trainer.state.global_step) and None)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert not names_in(tmp_path / "b")


@BOTH
def test_the_clock_saves_too(build, tmp_path, monkeypatch):
    trainer = build(saving(tmp_path, save_steps=100, save_minutes=2))
    monkeypatch.setattr(
        "grpo_runtime.checkpoint.manager.time", type("Clock", (), {"monotonic": lambda: 70 * trainer.state.global_step})
    )
    trainer.train()
    assert names_in(tmp_path)[:2] == ["checkpoint-2", "checkpoint-4"]


@BOTH
def test_a_reward_that_draws_random_numbers_goes_on_where_it_was(build, tmp_path):
    def reward(completions, **_):
        return [random.random() + torch.rand(1).item() for _ in completions]

    def interrupted(trainer_state, **arguments):
        values = reward(**arguments)
        return values if trainer_state.global_step < 2 else signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        build(saving(tmp_path, save_steps=100), interrupted).train()
    assert_resumes_as_if_unbroken(build, tmp_path, reward)


@BOTH
def test_a_run_that_goes_back_never_returns_to_the_way_that_it_left(build, tmp_path):
    shutil.copytree(finished_run(build), tmp_path, dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="after step 2 have been moved"):
        build(saving(tmp_path, max_steps=3)).train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert names_in(tmp_path) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]
    assert names_in(tmp_path, "left-at-step-2-*/*") == ["checkpoint-3", "checkpoint-4", "checkpoint-5"]


@BOTH
def test_an_adapter_is_not_resumed_on_another_base_or_at_another_scale(build, tmp_path):
    def resumed(model=None, rows=ROWS, **lora):
        build(saving(tmp_path), rows=rows, model=model, peft_config=LoraConfig(**lora)).load_checkpoint(True)

    build(saving(tmp_path, max_steps=1), peft_config=LoraConfig()).train()
    other = build_model(Model())
    other.lm_head.weight.data *= 1.1
    with pytest.raises(ValueError, match="another base model"):
        resumed(other)
    with pytest.raises(ValueError, match="another lora_alpha"):
        resumed(lora_alpha=64)
    with pytest.warns(UserWarning, match="other prompts"):
        resumed(rows=ROWS[::-1])


@pytest.mark.filterwarnings("ignore")
def test_a_run_that_diverges_keeps_the_checkpoint_from_before(tmp_path):
    trainer = neuron_trainer(saving(tmp_path, max_steps=9, save_total_limit=2))
    trainer.optimizer.register_step_pre_hook(
        lambda optimizer, *_: optimizer.param_groups[0].update(lr=1e30 if trainer.state.global_step else 0.01)
    )
    with pytest.raises(FloatingPointError) as caught:
        trainer.train()
    assert caught.value.__notes__[0].endswith(f"If step 2 has spoilt its weights, go on from {tmp_path}/checkpoint-1.")


@pytest.mark.filterwarnings("ignore")
def test_a_reward_that_exits_or_always_fails_does_not_end_in_success():
    trainer = reference_trainer({"reward_failure": "none", "max_steps": 20}, lambda **_: sys.exit(0))
    with pytest.raises(RewardError, match=r"raised SystemExit.*10 times in a row"):
        trainer.train()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_does_not_refuse_a_run_after_a_killed_one(code, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(code, "no locks here")

    monkeypatch.setattr("fcntl.flock", flock)
    (tmp_path / LOCK_FILE).write_text("1\nanother-host\n")
    reference_trainer(saving(tmp_path, max_steps=1)).train()
    assert (tmp_path / "checkpoint-1").is_dir()


@BOTH
def test_another_run_is_never_overwritten(build, tmp_path):
    def start_another(**arguments):
        with pytest.raises(FileExistsError, match="Another run is training"):
            build(saving(tmp_path / "a")).train()
        return varied(**arguments)

    build(saving(tmp_path / "a", max_steps=1), start_another).train()
    build(saving(tmp_path / "b", max_steps=1)).train()
    for checkpoint in (None, str(tmp_path / "b/checkpoint-1")):
        with pytest.raises(FileExistsError, match="already holds a model"):
            build(saving(tmp_path / "a")).train(resume_from_checkpoint=checkpoint)


def test_a_lora_checkpoint_leaves_out_the_base(tmp_path):
    trainer = neuron_trainer(saving(tmp_path, max_steps=1), peft_config=LoraConfig(r=1))
    trainer.train()
    files = list((tmp_path / "checkpoint-1").iterdir())
    assert (
        sum(path.stat().st_size for path in files if path.suffix == ".safetensors")
        < weights_of(trainer.model).nbytes / 4
    )
    assert {path.suffix for path in files} <= {".safetensors", ".json", ".jinja", ".md"}


@BOTH
@pytest.mark.filterwarnings("ignore:The gradient of step")
def test_a_gradient_that_is_not_finite_is_skipped_until_it_persists(build):
    def trainer_with(bad_steps):
        def reward(trainer_state, **arguments):
            return [value * (1e300 if trainer_state.global_step in bad_steps else 1) for value in varied(**arguments)]

        return build({"max_steps": 5, "scale_rewards": "none", "max_skipped_steps": 2}, reward)

    trainer = trainer_with({1, 2, 4})
    trainer.train()
    assert [entry["skipped_steps"] for entry in trainer.state.log_history if "reward" in entry] == [0, 1, 2, 2, 3]
    assert weights_of(trainer.model).isfinite().all()

    trainer, one_step = trainer_with({1, 2, 3}), build({"max_steps": 1, "scale_rewards": "none"})
    with pytest.raises(FloatingPointError, match="step 4 is not finite, as were those of the 2 before it"):
        trainer.train()
    one_step.train()
    assert torch.equal(weights_of(trainer.model), weights_of(one_step.model))


@BOTH
def test_a_reward_that_hangs_is_ended_with_what_it_started(build, tmp_path):
    def hangs_once(trainer_state, log_metric, **arguments):
        if trainer_state.global_step == 1:
            (tmp_path / "pids").write_text(json.dumps([os.getpid(), subprocess.Popen(["sleep", "600"]).pid]))
            math.factorial(10**9)  # One call into C, which no signal handler or thread can cut short
        log_metric("seen", 1)
        return varied(**arguments)

    trainer = build({"max_steps": 3, "reward_timeout": 1.5, "reward_failure": "none"}, hangs_once)
    with pytest.warns(UserWarning, match="took more than reward_timeout=1.5 seconds|Every reward"):
        trainer.train()
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    assert [(log["rewards/hangs_once/failed"], log.get("seen")) for log in logs] == [(0, 1), (1, None), (0, 1)]
    time.sleep(0.1)
    for pid in json.loads((tmp_path / "pids").read_text()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("reward", "message"), [(lambda **_: os._exit(3), "ended its process"), (lambda **_: {}["x"], "raised KeyError")]
)
def test_a_failure_in_the_rewards_process_is_named(reward, message):
    with pytest.raises(RewardError, match=message):
        reference_trainer({"reward_timeout": 30}, reward).train()
