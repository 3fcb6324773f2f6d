import json

import pytest
import torch
import trl
from datasets import Dataset
from helpers import ROWS, SMALL, evidence, neuron_trainer, varied, weights_of
from peft import LoraConfig
from transformers import TrainerCallback

from conformance.fixtures.models import build_model, build_tokenizer, saved_model
from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer
from scenarios.kinds import Model


class Events(TrainerCallback):
    def __init__(self):
        self.seen = []

    def __getattribute__(self, name):
        if name.startswith("on_") and name not in ("on_prediction_step", "on_substep_end"):
            return lambda args, state, *_, **__: self.seen.append((name, state.global_step))
        return super().__getattribute__(name)


def trl_trainer(options, reward=varied, **arguments):
    config = trl.GRPOConfig(**SMALL | {"use_cpu": True, "bf16": False, "logging_steps": 1} | options)
    dataset = Dataset.from_list(ROWS)
    return trl.GRPOTrainer(
        build_model(Model()), reward, config, dataset, processing_class=build_tokenizer(), **arguments
    )


def test_callbacks_and_logs_match_trl(tmp_path):
    options = {"max_steps": 4, "logging_steps": 2, "save_strategy": "epoch", "eval_strategy": "steps", "eval_steps": 3}
    runs = []
    for name, build in (("ours", neuron_trainer), ("trl", trl_trainer)):
        events = Events()
        trainer = build(
            options | {"output_dir": str(tmp_path / name)}, callbacks=[events], eval_dataset=Dataset.from_list(ROWS)
        )
        trainer.train()
        runs.append((events.seen, trainer.state.log_history))
    (our_events, our_log), (their_events, their_log) = runs
    assert our_events == their_events
    assert [(entry["step"], entry["epoch"]) for entry in our_log] == [
        (entry["step"], entry["epoch"]) for entry in their_log
    ]
    assert set(their_log[0]) - set(our_log[0]) == set()


def test_rollout_func_trains_as_in_trl(tmp_path):
    def rollout(prompts, trainer):
        ids = trainer.processing_class(prompts)["input_ids"]
        completions = [[10 + n, 20, 30 + n][: 1 + n % 3] + [2] * (n % 2) for n in range(len(prompts))]
        return {
            "prompt_ids": ids,
            "completion_ids": completions,
            "logprobs": [[0.0] * len(tokens) for tokens in completions],
            "env_mask": [[int(token != 20) for token in tokens] for tokens in completions],
            "bonus": [n * n for n in range(len(prompts))],
        }

    options = {"optim": "sgd", "learning_rate": 0.1, "output_dir": str(tmp_path), "save_strategy": "no"}
    updates = []
    for build in (neuron_trainer, trl_trainer):
        trainer = build(options, lambda bonus, **_: bonus, rollout_func=rollout)
        trainer.train()
        updates.append(weights_of(trainer.model) - weights_of(build_model(Model())))
    assert (updates[0] - updates[1]).norm() < 1e-4 * updates[1].norm()


GOOD = {"prompt_ids": [[1, 9]] * 8, "completion_ids": [[9]] * 8}


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must return a dict"),
        ({"prompt_ids": []}, "has completion_ids"),
        (GOOD | {"completion_ids": [[9]] * 2}, "must be 8 .* has 2"),
        (GOOD | {"completion_ids": [[]] * 8}, "8 are empty"),
        (GOOD | {"completion_ids": [[61]] * 8}, "has 61 embeddings"),
        (GOOD | {"env_mask": [[1, 1]] * 8}, "env_mask"),
        (GOOD | {"extra": [1]}, "extra has 1 entries"),
    ],
)
def test_a_bad_rollout_is_named(result, message):
    with pytest.raises(ValueError, match=message):
        neuron_trainer(rollout_func=lambda prompts, trainer: result).train()


def test_a_stopped_run_goes_on_to_the_same_weights():
    class StopOnce(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 1

    options = {"max_steps": 4, "num_iterations": 2}
    unbroken, stopped = neuron_trainer(options), neuron_trainer(options, callbacks=[StopOnce()])
    unbroken.train()
    assert stopped.train().global_step == 1
    assert stopped.train().global_step == 4
    assert torch.equal(weights_of(unbroken.model), weights_of(stopped.model))


def test_evaluation_covers_every_prompt_and_leaves_the_run_alone():
    plain, evaluated = (
        neuron_trainer(),
        neuron_trainer({"eval_strategy": "steps", "eval_steps": 1}, eval_dataset=ROWS[:3]),
    )
    plain.train()
    evaluated.train()
    assert torch.equal(weights_of(plain.model), weights_of(evaluated.model))

    trainer = neuron_trainer(reward=lambda answer, **_: answer)
    metrics = trainer.evaluate({"odd": ROWS[:5], "one": ROWS[5:]})
    assert (metrics["eval_odd_reward"], metrics["eval_one_reward"]) == pytest.approx((2, 5))


def test_an_evaluation_set_is_checked_once_unless_it_changes(monkeypatch):
    checked, rows = [], ROWS[:1]
    monkeypatch.setattr("neuron_impl.trainer.evaluation.check_dataset", lambda rows, *_: checked.append(len(rows)))
    trainer = neuron_trainer(eval_dataset=rows)
    trainer.evaluate()
    rows.append(ROWS[1])
    trainer.evaluate()
    trainer.evaluate(ROWS[:2])
    assert checked == [1, 2, 2]


def test_the_loop_calls_the_methods_that_a_subclass_overrides(tmp_path):
    def noting(name):
        return lambda self, *args: called.add(name) or getattr(NeuronGRPOTrainer, name)(self, *args)

    called, names = set(), {"log", "evaluate", "save_model", "save_checkpoint", "load_checkpoint", "own_name"}
    cls = type("Mine", (NeuronGRPOTrainer,), {name: noting(name) for name in names})
    options = {"output_dir": str(tmp_path), "save_strategy": "steps", "eval_on_start": True, "max_steps": 1}
    for resume in (None, True):
        neuron_trainer(options, cls=cls, eval_dataset=ROWS[:1]).train(resume)
    assert called == names


def test_only_the_newest_checkpoints_of_this_run_are_kept(tmp_path):
    options = {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 1, "save_total_limit": 2}
    trainer = neuron_trainer(options | {"max_steps": 3})
    trainer.optimizer.register_step_post_hook(lambda *_: (tmp_path / "checkpoint-99").mkdir(exist_ok=True))
    trainer.train()
    assert sorted(path.name for path in tmp_path.glob("check*")) == ["checkpoint-2", "checkpoint-3", "checkpoint-99"]
    assert json.loads((tmp_path / "checkpoint-3/trainer_state.json").read_text())["global_step"] == 3


def test_with_lora_the_reference_policy_holds_only_the_adapter():
    trainer = neuron_trainer({"beta": 0.1}, peft_config=LoraConfig(r=2, task_type="CAUSAL_LM"))
    assert sum(map(torch.numel, trainer.run.reference_weights)) == trainer.model.get_nb_trainable_parameters()[0]


def test_samples_do_not_depend_on_waves_chunks_or_buckets():
    def sampled(**options):
        trainer = neuron_trainer({"max_steps": 1, "max_completion_length": 20} | options)
        trainer.train()
        return [sample.completion_ids for sample in trainer.last_update.samples]

    expected = sampled()
    assert len(set(map(tuple, expected))) == 8
    assert sampled(max_cache_bytes=1) == sampled(sampling_chunk_tokens=3, prompt_buckets=[200]) == expected


@pytest.mark.parametrize(
    ("options", "family", "message"),
    [
        ({"prompt_buckets": [4, 6]}, "llama", "Row 3 .* 7 tokens.*prompt_buckets"),
        ({"max_row_tokens": 12}, "llama", "Row 3 .*max_row_tokens, 12"),
        ({"max_completion_length": 250}, "gpt2", "Row 3 .*limit on positions, 256"),
    ],
)
def test_a_prompt_that_cannot_fit_is_refused_at_the_start(options, family, message):
    with pytest.raises(ValueError, match=message):
        neuron_trainer(options, model=build_model(Model(family)))


@pytest.mark.parametrize("backend", [evidence("eager"), "xla"])
def test_a_default_config_trains(backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = NeuronGRPOConfig(backend=backend)
    trainer = NeuronGRPOTrainer(build_model(Model()), varied, config, ROWS[:1], processing_class=build_tokenizer())
    assert trainer.train().global_step == 3
    assert not torch.equal(weights_of(trainer.model), weights_of(build_model(Model())))


def test_the_logged_padding_is_what_the_model_was_given():
    trainer = neuron_trainer({"max_steps": 1, "activation_checkpointing": False, "row_buckets": [64]})
    computed = []
    trainer.model.get_input_embeddings().register_forward_hook(
        lambda module, inputs, output: computed.append(inputs[0].numel() * torch.is_grad_enabled())
    )
    trainer.train()
    samples = trainer.last_update.samples
    needed = 1 + sum(len(prompt) - 2 for prompt in {tuple(sample.prompt_ids) for sample in samples})  # BOS once
    needed += sum(len(sample.completion_ids) for sample in samples)
    assert trainer.state.log_history[0]["padding_ratio"] == pytest.approx(1 - needed / sum(computed))


def test_a_rollout_func_or_reward_that_edits_its_prompts_changes_nothing_else():
    rows, lengths = [{"prompt": [{"role": "user", "content": f"w{n}"}]} for n in (9, 10)], []

    def reply_to(prompts):
        for prompt in prompts:
            prompt.append({"role": "assistant", "content": "w11"})
            lengths.append(len(prompt))

    def rollout(prompts, trainer):
        reply_to(prompts)
        return GOOD

    neuron_trainer(reward=lambda prompts, **_: reply_to(prompts) or [0] * 8, rows=rows, rollout_func=rollout).train()
    assert lengths == [2] * 32


def test_freezing_a_weight_mid_run_is_refused():
    trainer = neuron_trainer()
    trainer.model.lm_head.requires_grad_(False)
    with pytest.raises(ValueError, match="trainable weights have changed"):
        trainer.train()


def test_the_state_of_the_optimizer_can_be_saved_and_loaded():
    trained, fresh = neuron_trainer(), neuron_trainer()
    trained.train()
    fresh.optimizer.load_state_dict(trained.optimizer.state_dict())
    assert fresh.optimizer.steps_taken == 2
    assert fresh.optimizer.moments[1][0].any()
    torch.testing.assert_close(fresh.optimizer.moments, trained.optimizer.moments)


@pytest.mark.parametrize("name", ["dtype", "torch_dtype"])
def test_a_frozen_base_is_loaded_in_the_type_asked_for(name):
    options = {"model_init_kwargs": {name: "bfloat16"}, "bf16": True}
    trainer = neuron_trainer(options, model=saved_model(Model())[0], peft_config=LoraConfig(task_type="CAUSAL_LM"))
    assert trainer.train().global_step == 2
    kinds = {(weight.requires_grad, weight.dtype) for weight in trainer.model.parameters()}
    assert kinds == {(False, torch.bfloat16), (True, torch.float32)}


@pytest.mark.parametrize(("name", "first", "second"), [("beta", 0.0, 0.1), ("loss_type", "grpo", "dr_grpo")])
def test_an_option_that_changes_within_a_rollout_applies_in_full(name, first, second):
    options = {"num_iterations": 2, "beta": 0.1, "warmup_steps": 1}  # Step 1 moves nothing.
    changed, constant = (neuron_trainer(options | {name: second}) for _ in range(2))
    setattr(changed.args, name, first)
    changed.loop.step(), constant.loop.step()
    setattr(changed.args, name, second)
    assert changed.loop.step() == pytest.approx(constant.loop.step())


def test_a_new_temperature_waits_for_the_next_rollout():
    trainer = neuron_trainer({"num_iterations": 2, "beta": 0.1, "learning_rate": 0.0})
    trainer.loop.step()
    trainer.args.temperature = 0.5
    assert trainer.loop.step()["kl"] == pytest.approx(0, abs=1e-9)
    trainer.loop.step()
    assert {sample.temperature for sample in trainer.last_update.samples} == {0.5}
