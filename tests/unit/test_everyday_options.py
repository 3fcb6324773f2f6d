"""The options of TRL's that scripts often set."""

import logging
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers
from helpers import ROWS, neuron_trainer, reference_trainer, weights_of
from replies import byte_tokenizer
from served import server
from transformers import EarlyStoppingCallback, RepetitionPenaltyLogitsProcessor, TrainerCallback, TrainerState

from conformance.fixtures.models import build_model, build_tokenizer
from grpo_cli.output import summary
from neuron_impl import NeuronGRPOConfig
from neuron_impl.sampling.stops import StopStrings, end_of
from neuron_impl.trainer.best_model import is_best_so_far
from neuron_impl.training.loss_scale import GROWTH_INTERVAL, LossScale
from scenarios.kinds import Model
from scenarios.runs import SERVED


def trained(options=None, **arguments):
    (trainer := neuron_trainer(options, **arguments)).train()
    return trainer


def test_options_that_cannot_change_the_result_get_one_notice():
    idle = {"use_liger_kernel": True, "torch_compile": True, "data_seed": 3}
    silent = {"gradient_checkpointing_kwargs": {"use_reentrant": True}, "generation_kwargs": {"do_sample": True}}
    with warnings.catch_warnings(record=True, action="always") as caught:
        trainer = trained(idle | silent)
    (notice,) = [str(each.message) for each in caught if each.category is UserWarning]
    assert all(name in notice for name in idle)
    assert torch.equal(weights_of(trainer.model), weights_of(trained().model))


def test_all_refusals_come_in_one_message():
    wrong = {
        "optim": "adafactor",
        "neftune_noise_alpha": 5.0,
        "generation_kwargs": {"top_k": 3, "stop": [""], "num_beams": 2},
    }
    with pytest.raises(ValueError) as caught:
        NeuronGRPOConfig(**wrong)
    names = [line.partition("=")[0] for line in str(caught.value).splitlines()]
    assert names == ["optim", "stop", "neftune_noise_alpha", "top_k", "num_beams"]


def test_the_log_level_is_set_and_tf32_off_a_gpu_is_a_notice():
    before = transformers.logging.get_verbosity()
    with pytest.warns(UserWarning, match="tf32=True has no effect"):
        neuron_trainer({"log_level": "error", "tf32": True})
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(before)
    assert level == logging.ERROR != before


# Sampling


def test_the_repetition_penalty_is_that_of_transformers():
    options = {"top_k": 1, "max_steps": 1, "max_completion_length": 12}
    samples = trained(options | {"repetition_penalty": 1.7}).last_update.samples
    twin, penalty = build_model(Model()), RepetitionPenaltyLogitsProcessor(1.7)
    for each in samples[::4]:
        ids = list(each.prompt_ids)
        for token in each.completion_ids:
            ids_1L = torch.tensor([ids])
            assert token == penalty(ids_1L, twin(input_ids=ids_1L).logits[:, -1]).argmax()
            ids.append(token)
    assert samples[0].completion_ids != trained(options).last_update.samples[0].completion_ids


@pytest.mark.parametrize(
    ("text", "kept"), [("aé</b>c</b>", "aé</b>"), ("a<eot></b>", "a<eot>"), ("a</b", None), ("両x", "両")]
)
def test_a_completion_ends_on_the_token_that_completes_a_stop_string(text, kept):
    tokenizer = byte_tokenizer()
    end = end_of(tokens := tokenizer.encode(text), [tokenizer.eos_token_id], StopStrings(["</b>", "両"], tokenizer))
    assert (end and tokenizer.decode(tokens[:end])) == kept


@pytest.mark.parametrize("key", ["stop", "stop_strings"])
def test_a_stop_string_only_cuts_what_is_sampled_and_is_no_truncation(key):
    options = {
        "max_steps": 1,
        "max_completion_length": 20,
        "sampling_chunk_tokens": 2,
        "mask_truncated_completions": True,
    }
    whole, cut = trained(options), trained(options | {"generation_kwargs": {key: ["w1", "w2"]}})
    decode = cut.processing_class.decode
    for long, short in zip(whole.last_update.samples, cut.last_update.samples, strict=True):
        ids = short.completion_ids
        assert ids == long.completion_ids[: len(ids)] and all(short.counted)
        assert "w1" not in decode(ids[:-1]) and "w2" not in decode(ids[:-1])
    assert (
        whole.state.log_history[0]["completions/clipped_ratio"]
        > cut.state.log_history[0]["completions/clipped_ratio"]
        == 0
    )


def test_a_server_is_asked_for_the_penalty_and_the_stop_strings(tmp_path):
    asked = []
    with server(lambda path, body: asked.append(body) if path == "/v1/completions" else None) as served:
        options = {
            "repetition_penalty": 1.2,
            "generation_kwargs": {"stop": "w1", "stop_token_ids": [9]},
            "max_steps": 1,
        }
        trained(served | options | {"output_dir": tmp_path}, model=build_model(SERVED))
    assert (asked[-1]["repetition_penalty"], asked[-1]["stop"]) == (1.2, ["w1"]) and 9 in asked[-1]["stop_token_ids"]


# fp16


def update_of(options, scale=None, factor=1.0):
    """`factor` scales the advantages, and so the gradient."""
    reward = lambda completion_ids, **_: [factor * (sum(ids) % 7) for ids in completion_ids]  # noqa: E731
    sampler = lambda prompts, _: [[10 + n, 20, 30 + n] for n in range(len(prompts))]  # noqa: E731
    fixed = {
        "optim": "sgd",
        "learning_rate": 0.1 / factor,
        "max_steps": 1,
        "scale_rewards": "none",
        "max_grad_norm": 0.0,
    }
    trainer = neuron_trainer(fixed | options, reward, sampler=sampler)
    start = weights_of(trainer.model)
    trainer.run.loss_scale.value = scale or trainer.run.loss_scale.value
    trainer.train()
    return weights_of(trainer.model) - start, trainer


def gap(found, exact):
    return ((found - exact).norm() / exact.norm()).item()


def test_loss_scaling_keeps_a_gradient_that_fp16_would_lose():
    exact = update_of({}, factor=1e-6)[0]
    assert 1e-5 < gap(update_of({"fp16": True}, factor=1e-6)[0], exact) < 0.01
    assert gap(update_of({"fp16": True}, scale=1, factor=1e-6)[0], exact) > 0.2


def test_a_step_that_overflows_is_taken_again_at_a_lower_scale_which_a_checkpoint_keeps(tmp_path):
    update, trainer = update_of({"fp16": True, "output_dir": tmp_path}, scale=2.0**24)
    assert gap(update, update_of({})[0]) < 0.01 and trainer.state.log_history[0]["skipped_steps"] == 0
    resumed = neuron_trainer({"fp16": True, "optim": "sgd"})
    resumed.load_checkpoint(trainer.save_checkpoint())
    assert resumed.run.loss_scale.value == trainer.run.loss_scale.value < 2**24


def test_the_scale_doubles_after_many_good_steps():
    scale = LossScale(4.0)
    for _ in range(GROWTH_INTERVAL):
        scale.has_worked(4.0)
    assert (scale.value, list(scale.lower_values())) == (8, [4, 2, 1])


# The best model


def with_best_at_step_two(tmp_path, callbacks=(), **options):
    def reward(completions, answer, trainer_state, **_):
        is_held_out = answer[0] == "held out"
        return [-abs(trainer_state.global_step - 2) if is_held_out else n for n in range(len(completions))]

    class Weights(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            by_step[state.global_step] = weights_of(model)

    by_step = {}
    best = {
        "load_best_model_at_end": True,
        "metric_for_best_model": "reward",
        "eval_strategy": "steps",
        "eval_steps": 1,
    }
    options = best | {"save_strategy": "steps", "save_steps": 1, "max_steps": 4, "output_dir": tmp_path} | options
    held_out = [ROWS[0] | {"answer": "held out"}]
    return neuron_trainer(options, reward, eval_dataset=held_out, callbacks=[Weights(), *callbacks]), by_step


@pytest.mark.parametrize(
    "options", [{"save_total_limit": 1}, {"save_steps": 4}, {"save_strategy": "best", "save_total_limit": 1}]
)
def test_the_best_model_is_kept_and_loaded_at_the_end(options, tmp_path):
    trainer, by_step = with_best_at_step_two(tmp_path, **options)
    trainer.train()
    assert torch.equal(weights_of(trainer.model), by_step[2]) and not torch.equal(by_step[2], by_step[4])
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-2")
    trainer.load_checkpoint(trainer.save_checkpoint())
    assert torch.equal(weights_of(trainer.model), by_step[4])


def test_the_summary_and_the_card_are_of_the_best_model(tmp_path):
    trainer, _ = with_best_at_step_two(tmp_path)
    trainer.train()
    trainer.create_model_card()
    assert "Held-out reward (step 1, and 2)" in (text := "\n".join(summary(trainer))) and "after step 2" in text
    assert "for 2 steps" in (tmp_path / "README.md").read_text()


def test_an_evaluation_that_is_not_a_number_is_never_the_best():
    progress, config = TrainerState(), SimpleNamespace(metric_for_best_model="reward", greater_is_better=True)
    assert [is_best_so_far({"eval_reward": each}, progress, config) for each in (torch.nan, -3.0)] == [False, True]


def test_none_turns_a_sampling_filter_off():
    config = neuron_trainer({"top_p": None, "top_k": None, "repetition_penalty": None}).args
    assert (config.top_p, config.repetition_penalty) == (1, 1)


@pytest.mark.parametrize("trainer_of", [neuron_trainer, reference_trainer])
def test_a_message_in_parts_of_text_is_read_as_its_template_reads_it(trainer_of):
    def trained(content, template):
        (tokenizer := build_tokenizer()).chat_template = "{% for turn in messages %}" + template + "{% endfor %}"
        trainer = trainer_of(rows=[{"prompt": [{"role": "user", "content": content}]}] * 4, processing_class=tokenizer)
        trainer.train()
        return weights_of(trainer.model)

    parts = [{"type": "text", "text": "the sum "}, {"type": "text", "text": "of"}]
    by_part = "{% for part in turn.content %}{{ part.text }}{% endfor %}"
    assert torch.equal(trained(parts, by_part), trained("the sum of", "{{ turn.content }}"))
    with pytest.raises(ValueError, match="takes only a string"):
        trained(parts, "{{ turn.content }}")


def test_a_resumed_run_knows_its_best_and_transformers_can_stop_it_early(tmp_path):
    first, by_step = with_best_at_step_two(tmp_path, [EarlyStoppingCallback(1)])
    first.train()
    assert first.state.global_step == 3
    resumed, _ = with_best_at_step_two(tmp_path)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.state.global_step == 4 and torch.equal(weights_of(resumed.model), by_step[2])


def test_a_metric_that_no_evaluation_gives_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"'eval_acuracy', but an evaluation gives .*eval_reward"):
        with_best_at_step_two(tmp_path, metric_for_best_model="acuracy")[0].train()


def test_the_completions_reach_wandb_as_a_table(monkeypatch):
    logged = []
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=object(), Table=dict, log=logged.append))
    trainer = neuron_trainer({"log_completions": True, "log_unique_prompts": True, "num_completions_to_print": 0})
    trainer.args.report_to = ["wandb"]  # Now, so that transformers' own callback is not added.
    trainer.train()
    table = logged[1]["completions"]
    assert len(logged) == 2 and table["columns"] == ["step", "prompt", "completion", "varied"]
    assert [row[0] for row in table["data"]] == [2, 2]
