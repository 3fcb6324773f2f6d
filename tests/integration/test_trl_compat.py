"""The kinds of reward and of argument in TRL's own examples, beside real TRL where it can be."""

import asyncio

import pytest
import torch
import trl
from datasets import Dataset
from helpers import ROWS, SMALL, neuron_trainer, reference_trainer
from transformers import AutoModelForSequenceClassification, TrainerState
from trl.rewards import accuracy_reward, get_soft_overlong_punishment, think_format_reward

from conformance.fixtures.models import build_tokenizer, saved_model
from grpo_runtime.rewards import builtin as usual_rewards
from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer
from scenarios.kinds import Model

CHATS = [{"prompt": [{"role": "user", "content": row["prompt"]}], "solution": "$3$"} for row in ROWS]


@pytest.fixture
def reward_model(tmp_path):
    torch.manual_seed(0)
    folder = saved_model(Model())[0]
    AutoModelForSequenceClassification.from_pretrained(folder, num_labels=1).save_pretrained(tmp_path / "judge")
    build_tokenizer(adds_bos=False).save_pretrained(tmp_path / "judge")  # TRL would leave a BOS off plain text.
    return str(tmp_path / "judge")


@pytest.mark.parametrize("rows", [ROWS, CHATS], ids=["text", "chat"])
def test_a_reward_model_scores_as_under_trl(rows, reward_model, tmp_path):
    rows, texts = rows[:3], [" w20 w21", " w22", " w9 w9 w9 w30"]
    config = trl.GRPOConfig(str(tmp_path / "out"), use_cpu=True, bf16=False, **SMALL)
    theirs = trl.GRPOTrainer(saved_model(Model())[0], reward_model, config, Dataset.from_list(rows))
    completions = [text if "answer" in rows[0] else [{"role": "assistant", "content": text}] for text in texts]
    expected = theirs._calculate_rewards(rows, [row["prompt"] for row in rows], completions, [[]] * 3)
    for build in (reference_trainer, neuron_trainer):
        ours = build(reward=reward_model)
        assert ours.rewards.names == theirs.reward_func_names == ["judge"]
        torch.testing.assert_close(ours.rewards(rows, texts, [[]] * 3, TrainerState())[0].float(), expected)
    assert expected.std() > 1e-3


def test_a_model_with_no_head_for_rewards_is_refused():
    with pytest.raises(ValueError, match=r"is not a reward model: it has no score\.weight"):
        neuron_trainer(reward=saved_model(Model())[0])


def test_a_script_with_a_name_trls_own_rewards_and_no_config_trains(reward_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rewards = [accuracy_reward, think_format_reward, get_soft_overlong_punishment(6, 3), reward_model]
    config = NeuronGRPOConfig(backend="eager", remove_unused_columns=False, reward_weights=[1, 1, 1, 2], **SMALL)
    trainer = NeuronGRPOTrainer(
        model=saved_model(Model())[0], reward_funcs=rewards, args=config, train_dataset=Dataset.from_list(CHATS)
    )
    trainer.train()
    log = trainer.state.log_history[0]
    assert {"rewards/accuracy_reward/mean", "rewards/think_format_reward/mean", "rewards/judge/mean"} < set(log)
    assert log["grad_norm"] > 0


def test_async_rewards_wait_side_by_side():
    async def meets(completions, **_):
        await asyncio.wait_for(both.wait(), 30)
        return [float(len(text)) for text in completions]

    both, trainer = asyncio.Barrier(2), reference_trainer(reward=[meets, meets])
    trainer.train()
    assert trainer.state.log_history[1]["rewards/meets_1/mean"] > 0


def test_the_usual_rewards():
    assert usual_rewards.exact_match([" 007\n", "7", "x"], ["007", "007", ""]) == [1, 0, None]
    texts = ["<think>a\nb</think> 4", "<think>a</think> ", "4 <think>a</think> 4", "<think>a</think><think>b</think> 4"]
    assert usual_rewards.think_format(texts) == [1, 0, 0, 0]
    assert usual_rewards.length_penalty(8, 4)([[0] * n for n in (1, 4, 6, 8, 9)]) == [0, 0, -0.5, -1, -1]
    given = [[{"role": "assistant", "content": "So it is 0.5"}], r"\boxed{1200}", "It is 13", "5", "7"]
    assert usual_rewards.math_answer(given, ["1/2", "6*200\n#### 1,200", 12, "", "007"]) == [1, 1, 0, None, 1]
    assert usual_rewards.exact_match(["7", "b", "0.00001", "700"], [7.0, ["a", "b"], 1e-5, 700.0]) == [1, 1, 1, 1]
    assert usual_rewards.math_answer([r"\boxed{on}", r"\boxed{\text{No}}", "0.00001"], ["no", "no", 1e-5]) == [0, 1, 1]
