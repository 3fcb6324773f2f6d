"""A reward function cannot damage the run, and a reward object's state is part of it."""

import asyncio
import os
import random
import signal
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROWS, SMALL, neuron_trainer, reference_trainer, varied, weights_of

from conformance.fixtures.models import build_model, build_tokenizer
from grpo_runtime.rewards.functions import RewardFunctions
from reference import GRPOConfig
from reference.config import Config
from reference.trainer import Trainer
from scenarios.kinds import Model

BOTH = pytest.mark.parametrize("build", [reference_trainer, neuron_trainer])


def core_trainer(options, reward, rows):
    config = Config(**SMALL | options, use_cpu=True)
    return Trainer(build_model(Model()), reward, config, rows, processing_class=build_tokenizer())


def saving(folder, **options):
    return {"output_dir": str(folder), "save_strategy": "steps", "save_logs": False} | options


def trained(trainer, **arguments):
    trainer.train(**arguments)
    return weights_of(trainer.model)


@pytest.mark.parametrize("build", [reference_trainer, neuron_trainer, core_trainer])
def test_an_edit_to_a_cell_reaches_no_sibling_no_other_reward_and_no_later_epoch(build):
    seen = []

    def edits(tests, **arguments):
        for own in tests:
            seen.append((len(own["cases"][0]), len(own["tags"]), own["array"][0], own["tensor"].item()))
            own["cases"][0].pop(), own["tags"].clear(), own["array"].fill(9), own["tensor"].add_(1)
        return varied(**arguments)

    cell = {"cases": ([1, 2],), "tags": {"a"}, "array": np.zeros(1), "tensor": torch.zeros(1)}
    build({}, [edits, edits], [row | {"tests": cell} for row in ROWS[:2]]).train()
    assert seen == [(2, 1, 0, 0)] * 32


def test_a_cell_that_is_not_data_is_passed_as_it_is():
    def reward(client, **arguments):
        seen.extend(each[0] for each in client)
        return varied(**arguments)

    lock, seen = threading.Lock(), []
    reference_trainer({"max_steps": 1}, reward, [row | {"client": [lock]} for row in ROWS]).train()
    assert seen == [lock] * 8


@BOTH
def test_a_change_of_directory_or_of_grad_mode_ends_with_the_call(build, tmp_path, monkeypatch):
    def moves(**arguments):
        os.chdir("sandbox")
        torch.set_grad_enabled(False)
        return varied(**arguments)

    async def moves_later(**arguments):
        return moves(**arguments)

    def sampler(prompt_ids, seeds):
        os.chdir("sandbox")
        return [[10 + index] for index in range(len(seeds))]

    monkeypatch.chdir(tmp_path)
    Path("sandbox").mkdir()
    build(saving("out", save_steps=1), [moves, moves, moves_later], sampler=sampler).train()
    assert sorted(path.name for path in tmp_path.glob("out/checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]
    assert (Path.cwd(), list(Path("sandbox").iterdir()), torch.is_grad_enabled()) == (tmp_path, [], True)


class Curriculum:
    """Its rewards depend on every call so far. At `stop_at` it is signalled, and carries on as a bare except does."""

    def __init__(self, stop_at=None):
        self.generator, self.calls, self.stop_at = random.Random(0), torch.zeros(1), stop_at

    def __call__(self, completions, trainer_state, **_):
        self.calls += 1
        rewards = [self.generator.random() ** self.calls.item() for _ in completions]
        if trainer_state.global_step == self.stop_at:
            with suppress(BaseException):
                signal.raise_signal(signal.SIGTERM)
            return [1.0] + [0.0] * (len(completions) - 1)
        return rewards

    def state_dict(self):
        return {"generator": self.generator.getstate(), "calls": self.calls}

    def load_state_dict(self, state):
        self.generator.setstate(state["generator"])
        self.calls.copy_(state["calls"])


@BOTH
def test_a_signal_that_a_reward_swallows_takes_back_the_step_and_the_rewards_state(build, tmp_path):
    options = saving(tmp_path, max_steps=3)
    with pytest.raises(KeyboardInterrupt):
        build(options, Curriculum(stop_at=1)).train()
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    resumed = trained(build(options, Curriculum()), resume_from_checkpoint=True)
    assert torch.equal(resumed, trained(build({"max_steps": 3}, Curriculum())))


@BOTH
def test_what_a_scripts_own_handler_raises_is_not_swallowed_either(build):
    trainer, before = build({"reward_failure": "none"}, Curriculum(stop_at=1)), signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    try:
        with pytest.raises(SystemExit, match="3"):
            trainer.train()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert trainer.state.global_step == 1


def test_a_signal_cancels_an_async_reward():
    async def waits(**_):
        try:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
            await asyncio.sleep(600)
        finally:
            has_ended.set()

    has_ended = threading.Event()
    with pytest.raises(KeyboardInterrupt):
        reference_trainer(reward=waits).train()
    assert has_ended.wait(30)


@pytest.mark.parametrize(
    ("wrap", "options"), [(lambda own: partial(own.__call__), {}), (lambda own: own, {"reward_timeout": 60})]
)
def test_the_state_behind_a_method_or_in_a_worker_is_resumed(wrap, options, tmp_path):
    options = saving(tmp_path, max_steps=3, save_steps=2, **options)
    reference_trainer(options, wrap(Curriculum())).train()
    resumed = trained(reference_trainer(options, wrap(Curriculum())), resume_from_checkpoint=True)
    assert torch.equal(resumed, trained(reference_trainer({"max_steps": 3}, Curriculum())))


class Holder:
    def __init__(self, state=None):
        self.state = state

    def __call__(self, **arguments):
        return varied(**arguments)

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_state_comes_back_with_its_types(tmp_path):
    state = {
        (1, "key"): [{3}, frozenset([4]), b"\xff", None, float("inf"), 2**100],
        "containers": (Counter("aab"), OrderedDict(tensor=1), defaultdict(list, a=[1]), deque([1], 5)),
        "arrays": [np.arange(4, dtype=np.uint32).reshape(2, 2), np.float32(0.5), np.empty((0, 2)), torch.ones(2)],
    }
    reference_trainer(reward=Holder(state)).save_checkpoint(tmp_path)
    reference_trainer(reward=(resumed := Holder())).load_checkpoint(tmp_path)
    assert repr(resumed.state) == repr(state)


def test_a_state_that_cannot_be_saved_or_found_is_warned_of_and_costs_no_checkpoint(tmp_path):
    with pytest.warns(UserWarning, match="reward 'Holder' is not saved: it holds a lock"):
        reference_trainer(saving(tmp_path, save_steps=2), Holder([threading.Lock()])).train()
    resumed = reference_trainer(saving(tmp_path), Holder())
    with pytest.warns(UserWarning, match="no state for the reward 'Holder'"):
        resumed.load_checkpoint(True)
    assert resumed.state.global_step == 2


class Tally:
    """Counts its calls. From call number `spoils_at` on, its state cannot be pickled."""

    def __init__(self, spoils_at):
        self.calls, self.spoils_at = 0, spoils_at

    def __call__(self, completions, **_):
        self.calls += 1
        return [self.calls] * len(completions)

    def state_dict(self):
        return {"calls": self.calls, "hook": (lambda: 0) if self.calls >= self.spoils_at else None}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize("spoils_at", [0, 2])
def test_a_state_that_cannot_be_pickled_stays_in_its_worker_with_a_warning(spoils_at):
    def three_calls():
        rewards = RewardFunctions(Tally(spoils_at), GRPOConfig(reward_timeout=60).runtime)
        rewind = rewards.rewinder()
        found = [rewards([{"prompt": "a"}], ["b"], [[0]], None)[0].item() for _ in range(3)]
        rewind()
        return found, rewards.state_dict()

    with pytest.warns(UserWarning, match="state of the reward 'Tally' is not saved"):
        assert three_calls() == ([1, 2, 3], {})
