"""A right run audits as right, whichever trainer made it, and recording does not change it."""

import random

import numpy
import pytest
import torch
from auditing import TRAINERS, assert_right, audit_of, audit_of_a_case, audited, stage, trl_trainer
from helpers import ROWS, evidence, neuron_trainer, varied, weights_of
from peft import LoraConfig
from transformers import TrainerCallback

import conformance
from conformance.audit.ledger import STAGES
from conformance.fixtures.models import saved_model
from conformance.subjects import load_subject
from conformance.trace.folder import Trace
from scenarios.kinds import Model

pytestmark = pytest.mark.filterwarnings("ignore")
every_trainer = pytest.mark.parametrize("make", TRAINERS.values(), ids=TRAINERS)
REUSED = {"num_iterations": 2, "beta": 0.1, "max_steps": 4, "learning_rate": 0.003}


def lora(**options):
    return LoraConfig(r=4, target_modules="all-linear", **options)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.quick
@every_trainer
def test_every_stage_is_judged(make, tmp_path):
    options = REUSED | {"gradient_accumulation_steps": 2, "weight_decay": 0.1, "warmup_steps": 1}
    assert_right(audited(make(options, model=saved_model(Model())[0]), tmp_path / "trace"), *STAGES)


@every_trainer
def test_lora_in_bf16(make, tmp_path):
    trainer = make(REUSED | {"bf16": True}, model=saved_model(Model())[0], peft_config=lora())
    audit = audited(trainer, tmp_path / "trace")
    assert_right(audit, *STAGES)
    assert 1e-3 < stage(audit, "gradient").bound < 0.5


CASES = [
    "sampler=top-p,prompts=history,thinking=special,template_options=no-thinking,family=qwen3,adapter=dora,kl=0.2",
    evidence("sampler=plain,loss=rloo,prompts=tools,family=qwen2,batches=straddling,passes=2,order=shuffled,kl=0.2"),
    evidence("sampler=top-k,loss=cispo,temperature=0.7,family=moe,second_reward=model,entropy=adaptive"),
    evidence("sampler=min-p,loss=vespo,family=qwen3.5,adapter=new,loading=by-name,reward_kind=async,order=streamed"),
]


@pytest.mark.parametrize("subject", ["trl", "eager", "reference"])
@pytest.mark.parametrize("case", CASES)
def test_real_inputs(subject, case, tmp_path):
    assert_right(audit_of_a_case(load_subject(subject), case, tmp_path / "trace"), "prompts", "rewards", "sampling")


def test_the_balancing_loss_of_a_mixture_of_experts(tmp_path):
    assert_right(
        audit_of_a_case(load_subject("eager"), "sampler=plain,family=moe,router_loss=option", tmp_path / "trace")
    )


def test_on_xla(tmp_path):
    assert_right(audited(neuron_trainer({"backend": "xla"}), tmp_path / "trace"), *STAGES)


def test_dropout_widens_the_bounds_and_is_named(tmp_path):
    trainer = trl_trainer(peft_config=lora(lora_dropout=0.1, init_lora_weights=False), model=saved_model(Model())[0])
    audit = audited(trainer, tmp_path / "trace")
    assert_right(audit)
    assert any("Dropout is on" in each for each in audit.warnings)


class Noisy:
    """A reward with a state, which also draws from every global generator."""

    __name__, calls = "noisy", 0

    def __call__(self, completion_ids, **_):
        self.calls += 1
        noise = [random.random() + numpy.random.rand() + torch.rand(()).item() for _ in completion_ids]
        return [self.calls * value + more for value, more in zip(varied(completion_ids), noise, strict=True)]


@pytest.mark.quick
@every_trainer
def test_recording_leaves_the_run_bit_for_bit(make, tmp_path):
    def outcome(is_recorded):
        random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
        trainer = make(REUSED, Noisy(), model=saved_model(Model())[0], peft_config=lora(lora_dropout=0.1))
        if is_recorded:
            conformance.record(trainer, tmp_path / "trace", [1, 2, 3])
        trainer.train()
        logs = [[log.get(name) for name in ("loss", "reward", "grad_norm")] for log in trainer.state.log_history]
        return weights_of(trainer.model).tolist(), logs, random.random(), numpy.random.rand(), torch.rand(()).item()

    assert outcome(True) == outcome(False)
    assert Trace.open(tmp_path / "trace").step(1).answer_trials


def test_nothing_is_hooked_outside_the_chosen_steps(tmp_path):
    class Look(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            hooked.append(any(callable(vars(trainer).get(name)) for name in dir(type(trainer))))

    hooked, trainer = [], trl_trainer({"max_steps": 3}, callbacks=[Look()])
    conformance.record(trainer, tmp_path / "trace", [2])
    trainer.train()
    assert hooked == [False, True, False]


@every_trainer
def test_a_late_step_brings_the_one_that_sampled_its_rollout(make, tmp_path):
    audit = audited(make(REUSED, model=saved_model(Model())[0]), tmp_path / "trace", [4])
    assert audit.steps == [3, 4]
    assert_right(audit, "loss", "optimizer state")


@every_trainer
def test_after_a_resume(make, tmp_path):
    options = {"max_steps": 4, "beta": 0.1, "save_strategy": "steps", "save_steps": 2, "output_dir": "run"}
    first, second = (make(options, model=saved_model(Model())[0]) for _ in range(2))
    conformance.record(first, tmp_path / "trace", [2])
    first.train()
    conformance.record(second, tmp_path / "trace", [3, 4])
    second.train(resume_from_checkpoint="run/checkpoint-2")
    audit = audit_of(tmp_path / "trace")
    assert audit.steps == [2, 3, 4]
    assert_right(audit, "order", "loss", "optimizer state")


def test_a_large_model_is_kept_as_a_sample_and_judged_from_its_checkpoint(tmp_path):
    options = {"max_steps": 3, "save_strategy": "steps", "save_steps": 2, "output_dir": "run"}
    for steps in (1, 3):
        trainer = trl_trainer(options, model=saved_model(Model())[0])
        conformance.record(trainer, tmp_path / str(steps), [steps], weights_bytes=0, sample_bytes=20_000)
        trainer.train()
    kept = Trace.open(tmp_path / "3").tensors(3, "before")
    assert 0 < sum(each.nbytes for each in kept.values()) <= 20_000
    assert_right(audit_of(tmp_path / "1"))
    without = audit_of(tmp_path / "3")
    assert (without.status, stage(without, "update").status) == (2, "right")
    assert "--checkpoint" in without.verdict
    assert_right(audit_of(tmp_path / "3", checkpoint="run/checkpoint-2"))


@pytest.mark.parametrize(
    ("options", "name", "words"),
    [({"repetition_penalty": 1.3}, "sampling", "repetition_penalty"), ({"optim": "adafactor"}, "update", "Adafactor")],
)
def test_an_option_that_the_oracle_lacks_is_not_checked(options, name, words, tmp_path):
    audit = audited(trl_trainer(options), tmp_path / "trace")
    assert (audit.status, stage(audit, name).status) == (0, "not checked")
    assert words in stage(audit, name).not_checked[0]
    assert name in audit.verdict


def test_a_run_without_a_gradient_is_not_called_right(tmp_path):
    audit = audited(trl_trainer(reward=lambda completions, **_: [0.0] * len(completions)), tmp_path / "trace")
    assert audit.status == 2
    assert "Every advantage is 0" in audit.verdict


def test_rows_that_json_cannot_hold(tmp_path):
    rows = [row | {"blob": b"\xff", "score": float("nan"), "text": "\u2028\x00\U0001f600"} for row in ROWS]
    assert_right(audited(trl_trainer(rows=rows), tmp_path / "trace"), "rewards", "order")
