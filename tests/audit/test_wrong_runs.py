"""A fault is found at its own stage."""

from dataclasses import dataclass

import pytest
import torch
import trl
from auditing import assert_right, assert_wrong, audit_of, audit_of_a_case, audited, trl_trainer
from helpers import neuron_trainer, reference_trainer, varied
from transformers import TrainerCallback
from trl_faults import (
    FromTheFirstReply,
    HalfTheSchedule,
    ThroughText,
    always_active,
    checkpoints_penalty,
    column_of_the_first_row,
    in_order,
    no_router_loss,
    no_system,
    no_template_options,
    scored_at_padding,
    stripped,
    unparsed,
)

import conformance
from conformance.fixtures.models import build_model, saved_model
from conformance.subjects.declarations import declaration_of
from conformance.subjects.trl.trainer import TrlSubject
from scenarios.kinds import Model

pytestmark = pytest.mark.filterwarnings("ignore")
LONG = {"max_steps": 4, "max_completion_length": 24, "per_device_train_batch_size": 16}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


WITH_REAL_INPUTS = [
    (ThroughText, "sampler=plain,completion_length=37", "masks", "tokenised again"),
    (FromTheFirstReply, "sampler=plain,prompts=history", "masks", "The end of the prompt"),
    (stripped, "sampler=plain,completion_length=37", "rewards", "Whitespace"),
    (column_of_the_first_row, "sampler=plain", "rewards", "`answer`"),
    (unparsed, "sampler=plain,prompts=user,thinking=opened,parsing=template", "rewards", "not parsed"),
    (no_system, "sampler=plain,prompts=system", "prompts", "system"),
    (no_template_options, "sampler=plain,prompts=user,template_options=no-thinking", "prompts", "do not reach"),
    (checkpoints_penalty, "sampler=top-k,checkpoint=penalty", "sampling", "repetition_penalty=5"),
    (scored_at_padding, "sampler=plain,second_reward=model", "rewards", "padding"),
    (no_router_loss, "sampler=plain,family=moe,router_loss=option", "loss", ""),
    (in_order, "sampler=plain,order=shuffled", "order", "shuffle_dataset=True is ignored"),
    (HalfTheSchedule, "sampler=plain,epochs=counted,schedule=linear", "update", "schedule"),
    # TRL's own
    (trl.GRPOTrainer, "sampler=plain,family=gpt2", "log-probs", "left padding"),
    (trl.GRPOTrainer, "sampler=plain,adapter=pissa,kl=0.2", "loss", "reference policy is not"),
    (trl.GRPOTrainer, "sampler=plain,checkpoint=min-p", "sampling", "min_p=0.9"),
]


@pytest.mark.parametrize(("trainer_class", "case", "stage", "words"), WITH_REAL_INPUTS)
def test_a_fault_that_needs_real_inputs(trainer_class, case, stage, words, tmp_path):
    assert_wrong(audit_of_a_case(TrlSubject(trainer_class), case, tmp_path / "trace"), stage, words)


def test_an_adapter_that_is_scored_wrongly(tmp_path):
    audit = audit_of_a_case(TrlSubject(always_active), "prompts=user,adapter=activated", tmp_path / "trace")
    assert "log-probs" in [each.stage for each in audit.stages if each.status == "wrong"]


class Scaled(trl.GRPOTrainer):
    factor = 1.01

    def _compute_loss(self, model, inputs):
        loss = super()._compute_loss(model, inputs)
        return loss + (self.factor - 1) * (loss - loss.detach())


@pytest.mark.quick
@pytest.mark.parametrize("max_grad_norm", [1e-3, 1e3])
def test_a_gradient_one_percent_too_large(max_grad_norm, tmp_path):
    audit = audited(trl_trainer({"max_grad_norm": max_grad_norm}, cls=Scaled), tmp_path / "trace")
    assert_wrong(audit, "gradient", "1.01 times")


def test_a_gradient_a_tenth_too_large_in_bf16(tmp_path):
    trainer = trl_trainer({"bf16": True}, cls=type("Larger", (Scaled,), {"factor": 1.1}))
    assert_wrong(audited(trainer, tmp_path / "trace"), "gradient")


def test_a_gradient_that_is_too_large_only_off_policy_in_bf16(tmp_path):
    class Later(Scaled):
        factor = property(lambda self: 1 + 0.2 * self.state.global_step)

    model = build_model(Model())
    model.lm_head.weight.data *= 5  # Logits of a real size, which bf16 rounds coarsely
    audit = audited(
        trl_trainer({"bf16": True, "num_iterations": 2, "learning_rate": 1e-3}, model=model, cls=Later),
        tmp_path / "trace",
    )
    assert_wrong(audit, "gradient")
    assert audit.first_difference.step == 2


def test_old_log_probs_of_the_wrong_policy(tmp_path):
    class Rescores(trl.GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | {"old_per_token_logps": batch["old_per_token_logps"].roll(1, dims=0)}

    trainer = trl_trainer({"bf16": True, "num_iterations": 2}, cls=Rescores)
    assert_wrong(audited(trainer, tmp_path / "trace"), "log-probs", "old log-probs")


def test_a_factor_is_named(tmp_path):
    trainer = trl_trainer({"gradient_accumulation_steps": 3}, cls=type("Summed", (Scaled,), {"factor": 3}))
    assert_wrong(audited(trainer, tmp_path / "trace"), "gradient", "gradient_accumulation_steps")


@pytest.mark.parametrize("make", [neuron_trainer, reference_trainer])
def test_a_gradient_one_percent_too_large_in_our_trainers(make, tmp_path):
    model = build_model(Model())
    model.lm_head.register_full_backward_pre_hook(lambda _, outer: (1.01 * outer[0],))
    model.model.norm.weight.register_hook(lambda gradient: 1.01 * gradient)
    assert_wrong(
        audited(make({"verify_model": False} if make is neuron_trainer else {}, model=model), tmp_path / "trace"),
        "gradient",
    )


def test_a_stale_sampler(tmp_path):
    trainer = trl_trainer(LONG | {"learning_rate": 0.03}, model=saved_model(Model())[0])
    trainer.model.generate = build_model(Model()).generate
    assert_wrong(audited(trainer, tmp_path / "trace"), "sampling", "stale")


def test_a_sampler_that_is_too_cold_and_does_not_say_so(tmp_path):
    trainer = trl_trainer(LONG)
    trainer.model.lm_head.register_forward_hook(lambda head, _, logits: logits if head.training else 1.5 * logits)
    generate = trainer.model.generate
    trainer.model.generate = lambda **given: [trainer.model.eval(), generate(**given), trainer.model.train()][1]
    assert_wrong(audited(trainer, tmp_path / "trace"), "sampling", "temperature")


class OtherAdvantages(trl.GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"advantages": batch["advantages"].roll(1)}


class StopTokenMasked(trl.GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        batch["completion_mask"][:, -1] = 0
        return batch


class WithholdsAColumn(trl.GRPOTrainer):
    def _calculate_rewards(self, rows, *others):
        return super()._calculate_rewards([{"prompt": row["prompt"]} for row in rows], *others)


class ForgetsMoments(trl.GRPOTrainer):
    def training_step(self, *args):
        for state in self.optimizer.state.values():
            state["exp_avg"].zero_()
        return super().training_step(*args)


class OtherBetas(trl.GRPOTrainer):
    def training_step(self, *args):
        for group in self.optimizer.param_groups:
            group["betas"] = 0.9, 0.95
        return super().training_step(*args)


class KeepsGradients(trl.GRPOTrainer):
    def training_step(self, model, *args):
        model.zero_grad = lambda *_, **__: None
        return super().training_step(model, *args)


class LogsAnotherReward(trl.GRPOTrainer):
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        self._metrics["train"]["reward"][-1] += 0.01
        return batch


@pytest.mark.parametrize(
    ("trainer_class", "stage", "words"),
    [
        (OtherAdvantages, "advantages", "given to other completions"),
        (WithholdsAColumn, "rewards", "not given the column `answer`"),
        (StopTokenMasked, "masks", ""),
        (KeepsGradients, "gradient", "not zeroed"),
        (OtherBetas, "optimizer state", "second moment"),
        (ForgetsMoments, "update", ""),
        (LogsAnotherReward, "metrics", "reward is"),
    ],
)
def test_a_fault_in_a_step(trainer_class, stage, words, tmp_path):
    assert_wrong(audited(trl_trainer(cls=trainer_class), tmp_path / "trace"), stage, words)


@pytest.mark.parametrize("factor", [0, -1, 1])
def test_the_step_of_weights_in_bf16(factor, tmp_path):
    class Rescale(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            self.before = [each.detach().clone() for each in model.parameters()]

        def on_optimizer_step(self, *_, model, **__):
            for weight, before in zip(model.parameters(), self.before, strict=True):
                weight.data = (before + factor * (weight.float() - before)).to(before)

    trainer = trl_trainer({"learning_rate": 1e-5}, model=build_model(Model()).bfloat16(), callbacks=[Rescale()])
    audit = audited(trainer, tmp_path / "trace")
    assert_right(audit) if factor == 1 else assert_wrong(audit, "update")


def test_an_optimizer_that_lacks_some_weights(tmp_path):
    model = build_model(Model())
    trainer = trl_trainer(model=model, optimizers=(torch.optim.AdamW(model.lm_head.parameters()), None))
    assert_wrong(audited(trainer, tmp_path / "trace"), "update", "are not in the optimizer")


def test_a_reward_that_edits_what_the_next_is_given(tmp_path):
    def editing(completions, **_):
        completions[:] = [text + "!" for text in completions]
        return list(range(len(completions)))

    assert_wrong(audited(trl_trainer(reward=[editing, varied]), tmp_path / "trace"), "rewards", "'editing' before it")


def test_weights_that_change_between_steps(tmp_path):
    class Shrink(TrainerCallback):
        def on_step_end(self, *_, model, **__):
            model.lm_head.weight.data *= 0.999

    assert_wrong(audited(trl_trainer(callbacks=[Shrink()]), tmp_path / "trace"), "optimizer state", "lm_head")


def test_a_resume_that_loses_the_optimizer(tmp_path):
    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "save_only_model": True, "output_dir": "run"}
    trl_trainer(options | {"lr_scheduler_type": "constant"}).train()
    trainer = trl_trainer(options | {"lr_scheduler_type": "constant"})
    conformance.record(trainer, tmp_path / "trace", [3])
    trainer.train(resume_from_checkpoint="run/checkpoint-2")
    assert_wrong(audit_of(tmp_path / "trace"), "optimizer state", "Its state was lost")


# A trainer that differs on purpose


def test_a_declared_function_is_judged_only_with_its_class(tmp_path):
    class Signs(trl.GRPOTrainer):
        conformance = {
            "advantages": lambda groups, _: (groups.rewards_PGF - groups.rewards_PGF.mean(1, True)).sign()[..., 0]
        }

        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            return batch | {"advantages": batch["advantages"].sign()}

    audit = audited(trl_trainer(cls=Signs), tmp_path / "trace")
    assert audit.status == 2
    assert "--trainer" in audit.verdict
    assert_right(audit_of(tmp_path / "trace", declaration=declaration_of(TrlSubject(Signs))), "advantages")


def test_an_added_option_that_changes_the_run_is_no_verdict(tmp_path, monkeypatch):
    @dataclass
    class Config(trl.GRPOConfig):
        boost: float = 1.0

    monkeypatch.setattr(Scaled, "factor", 2)
    trainer = trl_trainer(cls=Scaled)
    trainer.args.__class__, trainer.args.boost = Config, 2.0
    audit = audited(trainer, tmp_path / "trace")
    assert audit.status == 2
    assert "boost" in audit.verdict
