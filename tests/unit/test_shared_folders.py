"""Two runs that name one output folder do not overwrite each other, whatever `save_strategy` is."""

import json

import pytest
import torch
from helpers import neuron_trainer, reference_trainer, varied, weights_of
from transformers import AutoModelForCausalLM

from conformance.fixtures.models import saved_model
from grpo_cli.train import main
from grpo_runtime.checkpoint.folders import CheckpointError
from scenarios.kinds import Model

BOTH = pytest.mark.parametrize("build", [reference_trainer, neuron_trainer])


@pytest.fixture(autouse=True)
def without_plots(monkeypatch):
    monkeypatch.setattr("grpo_runtime.monitor.run_log.plot", lambda *_: None)


def during_step(step, work):
    def reward(trainer_state, **arguments):
        if trainer_state.global_step + 1 == step:
            with torch.enable_grad():
                work()
        return varied(**arguments)

    return reward


def holds(folder, trainer):
    return torch.equal(weights_of(AutoModelForCausalLM.from_pretrained(folder)), weights_of(trainer.model))


@BOTH
def test_a_run_that_only_logs_locks_its_folder(build, tmp_path):
    def start_another():
        with pytest.raises(FileExistsError, match="Another run is training"):
            build(options).train()

    options = {"output_dir": str(tmp_path / "out"), "save_logs": True}
    trainer = build(options, during_step(2, start_another))
    trainer.train()
    assert list(map(json.loads, (tmp_path / "out/log.jsonl").read_text().splitlines())) == trainer.state.log_history


@BOTH
def test_runs_that_write_nothing_may_share_one_until_both_save(build, tmp_path):
    options = {"output_dir": str(folder := tmp_path / "out"), "max_steps": 1}
    first = build(options | {"seed": 1})
    second = build(options, during_step(1, first.train))
    second.train()
    assert not folder.exists()
    for _ in range(2):  # A run may overwrite its own.
        first.save_model()
        first.save_checkpoint()
    with pytest.raises(CheckpointError, match=r"Another run has written .*checkpoint-1"):
        second.save_checkpoint()
    with pytest.raises(FileExistsError, match=r"this run's model is in .*displaced-"):
        second.save_model(str(folder))
    assert holds(folder, first)
    assert holds(folder / "checkpoint-1", first)
    assert holds(next(folder.glob("displaced-*")), second)


def test_a_model_is_not_saved_into_the_folder_of_a_live_run(tmp_path):
    def save_the_first():
        with pytest.raises(FileExistsError, match="Another run has taken"):
            first.save_model()

    options = {"output_dir": str(tmp_path), "max_steps": 1, "save_logs": True}
    first, second = reference_trainer(options), reference_trainer(options, during_step(1, save_the_first))
    first.train()
    second.train()
    second.save_model()
    assert holds(tmp_path, second)


def test_a_resumed_run_replaces_the_model_that_it_saved_before(tmp_path):
    for steps in (1, 2):
        trainer = reference_trainer({"output_dir": str(tmp_path), "max_steps": steps})
        trainer.train(resume_from_checkpoint=steps > 1)
        trainer.save_checkpoint()
        trainer.save_model()
    assert holds(tmp_path, trainer)


def test_a_refused_resume_leaves_the_live_runs_tensorboard_alone(tmp_path, capsys):
    def resume():
        flags = ["--impl=reference", "--model", saved_model(Model())[0], "--data", str(tmp_path / "data.jsonl")]
        flags += ["--reward=length", "--num_generations=4", "--max_completion_length=6", "--use_cpu"]
        statuses.append(main([*flags, "--output_dir", str(tmp_path / "out"), "--resume_from_checkpoint"]))

    (tmp_path / "data.jsonl").write_text('{"prompt": "w9 w10"}\n' * 2)
    options, statuses = {"output_dir": str(tmp_path / "out"), "save_strategy": "steps", "save_steps": 1}, []
    reference_trainer(options, during_step(2, resume)).train()
    assert "Another run is training" in capsys.readouterr().err
    assert not (tmp_path / "out/runs").exists()  # Opening an event file there is what purges.
    assert statuses == [2]
