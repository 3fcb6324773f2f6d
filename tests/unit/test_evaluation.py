"""An evaluation depends on the weights and the data alone, changes nothing in the run, and is not lost."""

import random
import signal
import statistics

import numpy as np
import pytest
import torch
from helpers import ROWS, SMALL, neuron_trainer, varied, weights_of
from transformers import TrainerCallback

from conformance.fixtures.models import build_model, build_tokenizer
from neuron_impl import NeuronRLOOConfig, NeuronRLOOTrainer
from scenarios.kinds import Model

NOT_OF_THE_MODEL = ("eval_runtime", "eval_padding_ratio")


def noisy(completions, **_):
    return [random.random() + np.random.rand() + torch.rand(1).item() for _ in completions]


def patchy(answer, completion_ids, log_metric, **_):
    log_metric("answer", statistics.fmean(answer))
    return [None if sum(ids) % 5 < row else sum(ids) % 7 for row, ids in zip(answer, completion_ids, strict=True)]


def ragged(prompt_ids, seeds):
    return [[9 + seed % 11] * (seed % 6) + [2] * (seed % 3 > 0 or seed % 6 == 0) for seed in seeds]


def rloo_trainer(options, reward, **arguments):
    config = NeuronRLOOConfig(backend="eager", use_cpu=True, disable_tqdm=True, **SMALL | options)
    return NeuronRLOOTrainer(
        build_model(Model()), reward, config, ROWS, processing_class=build_tokenizer(), **arguments
    )


def evaluated(trainer, rows):
    return {name: value for name, value in trainer.evaluate(rows).items() if name not in NOT_OF_THE_MODEL}


@pytest.mark.parametrize(
    ("build", "options", "sampler"),
    [
        (neuron_trainer, {"max_prompt_length": 6}, None),
        (neuron_trainer, {"scale_rewards": "batch", "beta": 0.1, "mask_truncated_completions": True}, ragged),
        (neuron_trainer, {"loss_type": "vespo", "top_entropy_quantile": 0.5, "entropy_coef": 0.1}, ragged),
        (rloo_trainer, {"beta": 0.1}, ragged),
    ],
)
def test_no_metric_depends_on_the_batch_size(build, options, sampler):
    found = []
    for size in (4, 8, 20):
        trainer = build(options | {"per_device_eval_batch_size": size}, [patchy, noisy], sampler=sampler)
        trainer.model.lm_head.weight.data *= 1.5  # So that there is a KL
        found.append(evaluated(trainer, ROWS[:5]))
    assert found[:2] == [pytest.approx(found[2], rel=1e-4, abs=1e-6)] * 2
    assert found[0]["eval_answer"] == pytest.approx(2)
    assert found[0].get("eval_kl", 1) != 0


@pytest.mark.filterwarnings("ignore:Every reward")
def test_the_metrics_are_those_of_a_step_on_the_whole_set():
    def fixed(prompt_ids, seeds):
        return [[10 + index % 4] * (1 + len(ids) * index % 4 % 3) + [2] for index, ids in enumerate(prompt_ids)]

    options = {"per_device_train_batch_size": 24, "per_device_eval_batch_size": 4, "max_steps": 1}
    trainer = neuron_trainer(options | {"scale_rewards": "batch", "max_prompt_length": 6}, patchy, sampler=fixed)
    found = evaluated(trainer, ROWS)
    trainer.train()
    step = trainer.state.log_history[1]
    assert abs(step["loss"]) > 1e-3
    expected = {name: step[name.removeprefix("eval_")] for name in found if "@" not in name}
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)


class Counting:
    calls = 0

    def __call__(self, completions, **_):
        self.calls += 1
        return [self.calls * index % 3 for index in range(len(completions))]

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_it_takes_neither_trainings_random_numbers_nor_a_rewards_state():
    def trained(**options):
        trainer = neuron_trainer(options, [noisy, Counting()], eval_dataset=ROWS[:3])
        trainer.train()
        return trainer

    trainer = trained(eval_strategy="steps", eval_steps=1, eval_on_start=True)
    assert torch.equal(weights_of(trainer.model), weights_of(trained().model))
    assert len({entry.get("eval_rewards/noisy/mean") for entry in trainer.state.log_history} - {None}) == 1


class AsksForOne(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_evaluate = state.global_step == 2


@pytest.mark.parametrize(
    ("options", "callbacks", "step", "during"),
    [
        ({"eval_strategy": "steps", "eval_steps": 2}, [], 2, "evaluation"),
        ({"eval_strategy": "steps", "eval_steps": 2}, [], 4, "evaluation"),
        ({"eval_strategy": "epoch", "save_steps": 3}, [], 3, "evaluation"),
        ({"eval_strategy": "epoch"}, [], 3, "update"),
        ({}, [AsksForOne], 2, "evaluation"),
    ],
)
def test_one_that_a_signal_cuts_short_is_made_when_the_run_goes_on(options, callbacks, step, during, tmp_path):
    def build(reward=varied, **more):
        held_out = [row | {"answer": None} for row in ROWS[:3]]
        return neuron_trainer({"max_steps": 4} | options | more, reward, eval_dataset=held_out, callbacks=callbacks)

    def signal_if(is_now):
        if is_now:
            signal.raise_signal(signal.SIGTERM)

    def reward(answer, trainer_state, **arguments):
        signal_if((answer[0], trainer_state.global_step) == (None, step) and during == "evaluation")
        return varied(**arguments)

    def evaluations(trainer):
        return [(entry["step"], entry["eval_reward"]) for entry in trainer.state.log_history if "eval_reward" in entry]

    saving = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_logs": False}
    stopped, unbroken = build(reward, **saving), build()
    stopped.optimizer.register_step_post_hook(
        lambda *_: signal_if(stopped.state.global_step + 1 == step and during == "update")
    )
    with pytest.raises(KeyboardInterrupt):
        stopped.train()
    unbroken.train()
    assert step in dict(evaluations(unbroken)).keys() - dict(evaluations(stopped)).keys()
    resumed = build(**saving)
    resumed.train(resume_from_checkpoint=True)
    assert evaluations(resumed) == evaluations(unbroken)
    assert torch.equal(weights_of(resumed.model), weights_of(unbroken.model))
