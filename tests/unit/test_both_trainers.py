"""What a user can expect of either trainer."""

import math

import pytest
import torch
from helpers import ROWS, neuron_trainer, reference_trainer, varied, weights_of
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM

from conformance.fixtures.models import build_model
from grpo_runtime.rewards.functions import RewardError
from scenarios.kinds import Model

both = pytest.mark.parametrize("build", [reference_trainer, neuron_trainer])


@both
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "ppo"}, "loss_type='ppo'.*'dr_grpo'"),
        ({"temperature": 0}, "temperature=0.*above 0"),
        ({"learning_rate": "1e-5"}, "learning_rate='1e-5'.*a number"),
        ({"beta": math.nan}, "beta=nan"),
        ({"num_generations": 1}, "num_generations=1.*at least 2"),
        ({"num_generations": 3}, "8 completions does not divide.*multiple of 3"),
        ({"reward_weights": [1.0, 2.0]}, "2 entries for 1 reward"),
        ({"optim": "adafactor"}, "optim='adafactor'"),
    ],
)
def test_a_wrong_option_is_named(build, options, message):
    with pytest.raises(ValueError, match=message):
        build(options)


@both
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "is empty"),
        (ROWS[:1], "1 rows.*takes 2 prompts"),
        ([*ROWS, {"question": "w9"}], "Row 6.*no 'prompt' column.*question"),
        ([*ROWS, {"prompt": None}], "Row 6.*None"),
        (iter(ROWS), "only once"),
        ([row | {"image": "a.png"} for row in ROWS], "'image' column"),
    ],
    ids=["empty", "short", "column", "null", "stream", "image"],
)
def test_a_bad_dataset_is_named(build, rows, message):
    with pytest.raises(ValueError, match=message):
        build(rows=rows)


@both
@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda **_: 1 / 0, "raised ZeroDivisionError"),
        (lambda completions: [], r"\*\*kwargs"),
        (lambda **_: [1.0], "1 rewards for 8 completions"),
        (lambda **_: 1.0, "a float for 8 completions"),
        (lambda **_: [0] * 7 + [math.inf], "inf for completion 7"),
        (lambda **_: ["1"] * 8, "'1' for completion 0"),
    ],
)
def test_a_bad_reward_stops_the_run_before_any_weight_changes(build, reward, message):
    trainer = build(reward=reward)
    with pytest.raises(RewardError, match=message):
        trainer.train()
    assert torch.equal(weights_of(trainer.model), weights_of(build_model(Model())))


@both
def test_a_gradient_that_is_not_finite_moves_no_weight(build):
    trainer = build({"scale_rewards": "none", "max_skipped_steps": 0}, reward=lambda **_: [0, 1e38] * 4)
    with pytest.raises(FloatingPointError, match="step 1"):
        trainer.train()
    assert torch.equal(weights_of(trainer.model), weights_of(build_model(Model())))


@both
def test_rewards_get_trl_keywords_and_may_be_async(build):
    seen = {}

    async def reward(**arguments):
        seen.update(arguments)
        arguments["log_metric"]("mine", 3)
        return varied(**arguments)

    trainer = build({"max_steps": 1, "shuffle_dataset": False}, reward=reward)
    trainer.train()
    assert seen["answer"] == [0] * 4 + [1] * 4
    assert seen["prompts"] == [ROWS[0]["prompt"]] * 4 + [ROWS[1]["prompt"]] * 4
    assert seen["trainer_state"] is trainer.state
    assert trainer.state.log_history[0]["mine"] == 3


@both
def test_a_rollout_with_no_reward_at_all_is_warned_of(build):
    with pytest.warns(UserWarning, match="Every reward"):
        build(reward=lambda **_: [None] * 8).train()


@both
def test_the_seed_decides_the_run(build):
    def trained(seed):
        trainer = build({"seed": seed})
        trainer.train()
        return weights_of(trainer.model)

    assert torch.equal(trained(1), trained(1))
    assert not torch.equal(trained(1), trained(2))


def test_both_take_the_prompts_in_the_order_of_trl():
    from trl.trainer.utils import RepeatSampler

    sampler = RepeatSampler(ROWS[:5], mini_repeat_count=4, batch_size=2, seed=7)
    expected = [index for _ in range(3) for index in sampler]
    for build in (reference_trainer, neuron_trainer):
        seen = []

        def reward(answer, seen=seen, **arguments):
            seen += answer
            return varied(**arguments)

        build({"max_steps": -1, "num_train_epochs": 3, "seed": 7}, reward, ROWS[:5]).train()
        assert seen == expected


@both
def test_16_bit_weights_are_trained_in_fp32(build):
    trainer = build({"learning_rate": 1e-6, "max_steps": 1}, model=build_model(Model()).bfloat16())
    before = weights_of(trainer.model)
    trainer.train()
    assert (weights_of(trainer.model) != before).float().mean() > 0.5


@pytest.mark.parametrize(
    ("build", "options"), [(reference_trainer, {}), (neuron_trainer, {}), (neuron_trainer, {"backend": "xla"})]
)
@pytest.mark.parametrize("lora", [False, True])
def test_what_is_saved_loads_with_the_trained_weights(build, options, lora, tmp_path):
    spec = Model().but(tie_word_embeddings=True)
    peft_config = LoraConfig(r=2, task_type="CAUSAL_LM") if lora else None
    trainer = build(options | {"max_steps": 1}, model=build_model(spec), peft_config=peft_config)
    before = weights_of(trainer.model)
    trainer.train()
    trainer.save_model(str(tmp_path))
    loaded = (
        PeftModel.from_pretrained(build_model(spec), tmp_path)
        if lora
        else AutoModelForCausalLM.from_pretrained(tmp_path)
    )
    assert torch.equal(weights_of(loaded), weights_of(trainer.model))
    assert not torch.equal(weights_of(loaded), before)
    assert (tmp_path / "tokenizer.json").exists()


@both
@pytest.mark.filterwarnings("ignore:Every reward")
def test_a_rollout_with_no_reward_is_left_out_of_the_logged_mean(build):
    scores = iter([[None] * 8, [1, 3] * 4])
    trainer = build(
        {"steps_per_generation": 1, "gradient_accumulation_steps": 2, "max_steps": 1}, lambda **_: next(scores)
    )
    trainer.train()
    assert trainer.state.log_history[0]["reward"] == 2
