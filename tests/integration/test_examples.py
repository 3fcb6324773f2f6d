import importlib
from pathlib import Path

import pytest
from helpers import ROWS, neuron_trainer, reference_trainer


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


def test_no_held_out_sum_is_trained_on_in_either_order(example):
    train, held_out = (
        [frozenset(filter(str.isdigit, row["prompt"])) for row in rows] for rows in example("arithmetic").split_sums()
    )
    assert len(train) + len(held_out) == 100
    assert not set(train) & set(held_out)


def test_the_rewards(example):
    rewards = example("rewards")
    assert rewards.bare_answer([" 7\nNext", " 7 apples", " 70", ""], ["7"] * 4) == [1.2, 0.2, 0, 0]
    assert rewards.final_number(["3, so $1,200.", "1200 or 3", "none"], ["6*200\n#### 1200"] * 3) == [1, 0, 0]
    assert rewards.near_number(["9", "19", "none"], ["#### 9"] * 3) == [1, 0.5, 0]


@pytest.mark.parametrize(("build", "options"), [(reference_trainer, {}), (neuron_trainer, {"backend": "xla"})])
def test_a_tiny_model_learns(build, options):
    def even_tokens(completion_ids, **_):
        return [sum(token % 2 == 0 for token in ids) / 6 for ids in completion_ids]

    trainer = build(options | {"max_steps": 40, "per_device_train_batch_size": 16}, even_tokens, ROWS)
    trainer.train()
    rewards = [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]
    assert sum(rewards[:3]) / 3 < 0.65
    assert sum(rewards[-3:]) / 3 > 0.9
