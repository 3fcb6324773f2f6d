"""The log, the completions, the plot, evaluation, the warnings, and dynamic sampling."""

import json
import warnings

import pytest
import torch
from helpers import ROWS, neuron_trainer, reference_trainer, varied
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from neuron_impl.algorithm.advantages import Rewards
from neuron_impl.trainer.eval_metrics import pass_at_k
from neuron_impl.training.programs import Learner

BOTH = pytest.mark.parametrize("build", [reference_trainer, neuron_trainer])


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@BOTH
def test_a_run_leaves_its_log_its_completions_and_a_plot(build, tmp_path, capsys):
    def noted(log_extra, completions, **arguments):
        log_extra("words", [len(text.split()) for text in completions])
        return varied(**arguments)

    (tmp_path / "log.jsonl").write_text("an earlier run\n")
    options = {"output_dir": str(tmp_path), "save_logs": True, "log_completions": True, "num_completions_to_print": 1}
    trainer = build(options, noted)
    trainer.train()
    assert lines_of(tmp_path / "log.jsonl") == trainer.state.log_history
    assert (tmp_path / "log.1.jsonl").read_text() == "an earlier run\n"
    completions = lines_of(tmp_path / "completions.jsonl")
    assert [each["step"] for each in completions] == [1] * 8 + [2] * 8
    assert all(each["words"] == len(each["completion"].split()) for each in completions)
    assert sum(each["rewards"]["noted"] for each in completions[:8]) / 8 == trainer.state.log_history[0]["reward"]
    assert capsys.readouterr().out.count("Completion: ") == 2
    assert (tmp_path / "training.png").read_bytes().startswith(b"\x89PNG")


def test_report_to_reaches_tensorboard(tmp_path):
    trainer = neuron_trainer({"output_dir": str(tmp_path), "report_to": "tensorboard"})
    trainer.train()
    events = EventAccumulator(str(next(tmp_path.rglob("events.*")))).Reload()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    assert [event.value for event in events.Scalars("train/reward")] == pytest.approx(rewards)


def test_pass_at_k_by_hand():
    rewards_PGF = torch.tensor([[1, 0, 0.5, torch.nan], [0, 0, 0, 0], [2, 1, 0, 0]], dtype=torch.float64)[..., None]
    expected = {"pass@1": (1 / 4 + 2 / 4) / 3, "pass@2": (1 / 2 + 5 / 6) / 3, "pass@4": 2 / 3}
    assert pass_at_k(Rewards(rewards_PGF, torch.ones(1)), 1.0) == pytest.approx(expected)


def test_only_the_first_evaluation_compiles_and_a_recompile_gives_its_cause(capsys):
    options = {"backend": "xla", "max_steps": 3, "eval_strategy": "steps", "eval_steps": 1, "disable_tqdm": False}

    def reward(trainer_state, **arguments):
        compiles.append(capsys.readouterr().err.count("Compiling"))
        return varied(**arguments)

    compiles, trainer = [], neuron_trainer(options | {"per_device_eval_batch_size": 4}, reward, eval_dataset=ROWS[:1])
    with warnings.catch_warnings(action="error"):
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        trainer.train()
    assert compiles[0] == 2  # The pass over the prompts, and a step of sampling
    assert compiles[3:] == [0, 0, 0]
    assert sum("eval_pass@4" in entry for entry in trainer.state.log_history) == 3
    trainer.state.max_steps, trainer.top_k, trainer.control.should_training_stop = 4, 5, False
    with pytest.warns(UserWarning, match="Step 4 compiles a step of sampling again: a sampling filter"):
        trainer.train()


@BOTH
def test_flat_rewards_and_cut_off_completions_are_warned_of(build):
    def endless(prompt_ids, seeds):
        return [[9] * 6] * len(seeds)

    with pytest.warns(UserWarning, match="In the last 5 rollouts") as caught:
        build({"max_steps": 7}, lambda completions, **_: [1] * len(completions), sampler=endless).train()
    assert [("were equal" in str(each.message), "cut off" in str(each.message)) for each in caught] == [(1, 0), (0, 1)]


def test_a_lack_of_memory_for_the_longest_prompt_shows_before_the_first_step(monkeypatch):
    def accumulate(self, gradients, row, *rest):
        if row.packed.positions_N.max() > 100:
            raise torch.OutOfMemoryError
        return real(self, gradients, row, *rest)

    real = Learner.accumulate
    monkeypatch.setattr(Learner, "accumulate", accumulate)
    trainer = neuron_trainer({"shuffle_dataset": False}, rows=[*ROWS, {"prompt": "w9 " * 150}])
    with pytest.raises(torch.OutOfMemoryError):
        trainer.train()
    assert trainer.run.rollouts_taken == 0


@BOTH
@pytest.mark.parametrize(("tries", "trained", "used", "left"), [(1, [2, 1], 1, 1), (5, [2, 5], 2, 0)])
def test_dynamic_sampling_takes_the_first_groups_that_differ(build, tries, trained, used, left):
    def reward(answer, **_):
        return [index * (row in (2, 5)) for index, row in enumerate(answer)]

    trainer = build({"dynamic_sampling_tries": tries, "shuffle_dataset": False, "max_steps": 1}, reward)
    trainer.train()
    is_static = build is neuron_trainer
    prompts = (
        [each.prompt_ids for each in trainer.last_update.samples] if is_static else trainer.loop.rollout.prompt_ids
    )
    assert [ids[1] - 10 for ids in prompts[::4]] == trained
    log = trainer.state.log_history[0]
    assert (log["dynamic_sampling/tries"], log["dynamic_sampling/flat_groups_left"]) == (used, left)
