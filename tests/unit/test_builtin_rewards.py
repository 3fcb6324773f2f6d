"""Where the built-in rewards find the right answer, and which part of a reply they grade."""

import numpy as np
import pytest
from datasets import Dataset
from helpers import ROWS, neuron_trainer, reference_trainer

from grpo_runtime.rewards.builtin import exact_match, math_answer

BOTH = pytest.mark.parametrize("build", [reference_trainer, neuron_trainer])
COMPARING = pytest.mark.parametrize("reward", [exact_match, math_answer])


@BOTH
def test_a_dataset_in_verls_layout_trains(build):
    rows = [{"prompt": row["prompt"], "reward_model": {"style": "rule", "ground_truth": "w9"}} for row in ROWS]
    trainer = build({"max_steps": 1}, exact_match, Dataset.from_list(rows), sampler=lambda *_: [[9], [8], [8], [8]] * 2)
    trainer.train()
    assert trainer.state.log_history[0]["reward"] == 0.25


@COMPARING
def test_the_ground_truth_stands_in_for_a_missing_answer(reward):
    truths = ["7", "7", 7.0, np.array(["6", "7"]), {"target": ["6", "7"]}, "8", None]
    verls = [{"ground_truth": truth} for truth in truths]
    assert reward(["7"] * 7, reward_model=verls) == [1, 1, 1, 1, 1, 0, None]
    assert reward(["7"] * 3, answer=["8", None, ""], reward_model=[*verls[:2], None]) == [0, 1, None]


@COMPARING
@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"solution": ["7"]}, "needs the column 'answer'"),
        ({"reward_model": [{"style": "model"}]}, "has no ground_truth"),
        ({"reward_model": [{"ground_truth": {"inputs": []}}]}, "must be an answer"),
    ],
)
def test_columns_that_hold_no_answer_are_named(reward, columns, message):
    with pytest.raises(ValueError, match=message):
        reward(["7"], **columns)


@pytest.mark.parametrize(
    ("reply", "right"),
    [
        ("<think>\nIt could be \\boxed{42}. No.\n</think>\n\nThe answer is 41.", 0),
        ("<think>\nTry 12. No wait, 6 * 7 = 42, but", 0),
        ("<think>\\boxed{42}</think>", 0),
        ("<think>\nSo the final answer is $41$. I hope. Hmm, no.\n</think>\n\n\\boxed{42}", 1),
        ("\\boxed{41}, or not.</think>It is 42.", 1),
        ("<think>x</think><answer>42</answer>", 1),
        ("<answer>42</answer> No: <answer>41</answer>", 0),
    ],
)
def test_math_answer_grades_what_follows_the_reasoning(reply, right):
    assert math_answer([reply, [{"role": "assistant", "content": reply}]], ["42"] * 2) == [right] * 2


def test_so_does_exact_match():
    assert exact_match(["<think>5?</think> 4\n", "<think>4</think>5", "<think>4"], ["4"] * 3) == [1, 0, 0]
