"""Checkpoints that resume, and streams. The catalogue's resume/ scenarios check the maths."""

import json
import shutil

import pytest
import torch
from datasets import Dataset
from helpers import ROWS, neuron_trainer, reference_trainer, weights_of

from conformance.fixtures.models import build_model
from scenarios.kinds import Model

# Step 3 ends in the middle of a rollout's first pass.
RUN = {"max_steps": 7, "steps_per_generation": 2, "num_iterations": 2, "per_device_train_batch_size": 4, "beta": 0.1}
RUN |= {"sync_ref_model": True, "ref_model_sync_steps": 2, "use_adaptive_entropy": True, "entropy_target": 9.0}


def stream():
    return Dataset.from_list(ROWS).to_iterable_dataset()


def saving(folder, **options):
    """Without logs, as their plot takes longer than the run."""
    return {"output_dir": str(folder), "save_strategy": "steps", "save_logs": False} | options


def losses(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@pytest.mark.parametrize("rows", [list, stream], ids=["list", "stream"])
@pytest.mark.parametrize("step", [1, 3, 4])
def test_the_reference_resumes_bit_for_bit(step, rows, tmp_path):
    unbroken, resumed = (reference_trainer(RUN, rows=rows() or ROWS) for _ in range(2))
    unbroken.train(lambda log: log["step"] == step and unbroken.save_checkpoint(tmp_path))
    resumed.load_checkpoint(tmp_path)
    resumed.train()
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))
    assert losses(resumed) == losses(unbroken)


@pytest.mark.parametrize(("backend", "rows"), [("eager", list), ("eager", stream), ("xla", list)])
def test_the_static_trainer_resumes_bit_for_bit(backend, rows, tmp_path):
    options = RUN | {"backend": backend, "output_dir": str(tmp_path)}
    unbroken = neuron_trainer(options | saving(tmp_path, save_steps=1), rows=rows() or ROWS)
    unbroken.train()
    for step in (1, 3, 4):
        resumed = neuron_trainer(options, rows=rows() or ROWS)
        resumed.train(str(tmp_path / f"checkpoint-{step}"))
        assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))
        assert losses(resumed) == losses(unbroken)


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    neuron_trainer(saving(folder)).train()
    return folder


@pytest.fixture
def saved(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run") / "checkpoint-2"


def test_true_takes_the_newest_checkpoint_and_the_run_may_be_made_longer(saved):
    trainer = neuron_trainer({"output_dir": str(saved.parent), "max_steps": 3})
    assert trainer.train(resume_from_checkpoint=True).global_step == 3
    assert len(losses(trainer)) == 3
    with pytest.raises(ValueError, match="there is no checkpoint in"):
        neuron_trainer({"output_dir": str(saved / "nowhere")}).train(resume_from_checkpoint=True)


def test_a_checkpoint_that_does_not_fit_is_refused_by_name(saved):
    with pytest.raises(ValueError, match="trained with num_generations=4, not 2"):
        neuron_trainer({"num_generations": 2}).train(saved)
    with pytest.raises(ValueError, match="other weights, such as"):
        neuron_trainer(model=build_model(Model("qwen2"))).train(saved)
    with pytest.raises(ValueError, match="NeuronGRPOTrainer wrote it"):
        reference_trainer().load_checkpoint(saved)
    state = saved / "run_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match="format 99"):
        neuron_trainer().train(saved)


@pytest.mark.parametrize("file", ["run_state.json", "run_state.safetensors"])
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(saved, file):
    (saved / file).write_bytes((saved / file).read_bytes()[:-20])
    trainer = neuron_trainer()
    before = weights_of(trainer.model)
    with pytest.raises(ValueError, match=f"cannot be resumed from {saved}"):
        trainer.train(saved)
    assert torch.equal(weights_of(trainer.model), before)


@pytest.mark.parametrize("build", [reference_trainer, neuron_trainer])
def test_a_stream_trains_as_its_list_does_over_several_epochs(build):
    streamed, listed = (build({"shuffle_dataset": False, "max_steps": 5}, rows=rows) for rows in (stream(), ROWS))
    streamed.train(), listed.train()
    assert torch.equal(weights_of(streamed.model), weights_of(listed.model))


@pytest.mark.parametrize("build", [reference_trainer, neuron_trainer])
def test_a_bad_stream_is_named(build):
    with pytest.raises(ValueError, match="Set max_steps"):
        build({"max_steps": -1}, rows=stream())
    with pytest.raises(ValueError, match="has 1 rows, but one rollout takes 2"):
        build(rows=stream().take(1)).train()
    with pytest.raises(ValueError, match="Row 3 of train_dataset has the prompt ''"):
        blank = stream().map(lambda row: {"prompt": row["prompt"] * (row["answer"] != 3)})
        build({"shuffle_dataset": False}, rows=blank).train()


def test_a_resumed_run_takes_its_new_learning_rate_and_counts_its_earlier_checkpoints(tmp_path):
    options = saving(tmp_path, save_steps=1, save_total_limit=2)
    neuron_trainer(options).train()
    resumed = neuron_trainer(options | {"max_steps": 4, "learning_rate": 4e-5})
    resumed.train(resume_from_checkpoint=True)
    rates = [entry["learning_rate"] for entry in resumed.state.log_history if "loss" in entry]
    assert rates == pytest.approx([0.01, 0.005, 2e-5, 1e-5])
    assert sorted(path.name for path in tmp_path.glob("*checkpoint*")) == ["checkpoint-3", "checkpoint-4"]


def test_a_rollout_that_was_scored_without_a_reference_policy_is_not_given_one(tmp_path):
    options = {"output_dir": str(tmp_path), "num_iterations": 2}
    neuron_trainer(options | saving(tmp_path, max_steps=1)).train()
    with pytest.raises(ValueError, match="scored with beta=0"):
        neuron_trainer(options | {"beta": 0.1}).train(resume_from_checkpoint=True)
