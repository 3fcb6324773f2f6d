"""Subjects that lack options: one with only Adam, one that always clips, and one without top_k."""

from dataclasses import fields, make_dataclass

import pytest
import torch
import trl

import reference
from conformance.checks.dispatch import judge
from conformance.subjects.reference import ReferenceSubject
from conformance.subjects.trl.trainer import TrlSubject
from proofs.forks import Edit, import_fork
from scenarios import CATALOGUE
from scenarios.runs import BASE

ADAM = {"optim": "adamw_torch", "adam_beta1": 0.9, "adam_beta2": 0.999, "adam_epsilon": 1e-8}
CLIPS = {"max_grad_norm": 1.0}


class Adapter:
    """The reference, which may set options behind the job's back and report less."""

    def __init__(self, fixed, trainer_class=reference.GRPOTrainer, tamper=lambda options: {}, report=None):
        self.conformance, self.trainer_class, self.tamper, self.report = {"fixed": fixed}, trainer_class, tamper, report

    def train(self, job):
        job.options |= self.tamper(job.options)
        if self.report:
            report = job.report
            job.report = lambda model, log, _, __, moments: self.report(report, model, log, moments)
        ReferenceSubject(self.trainer_class).train(job)


class TooLarge(reference.GRPOTrainer):
    def loss(self, batch):
        loss = super().loss(batch)
        return loss + 0.005 * (loss - loss.detach())


def run(scenario, subject):
    return judge(CATALOGUE[scenario], subject)


def with_moments(report, model, log, moments):
    report(model, log, moments=moments)


@pytest.mark.parametrize(
    "scenario",
    ["objective/clip", "objective/schedule", "objective/adamw", "masks/rloo-truncated", "resume/between-rollouts"],
)
def test_a_trainer_with_only_adam_passes_within_a_narrow_bound(scenario):
    trainer_class = reference.RLOOTrainer if "rloo" in scenario else reference.GRPOTrainer
    subject = Adapter(ADAM, trainer_class, report=with_moments)
    subject.conformance["supports"] = ["grpo", "rloo", "resume"]
    result = run(scenario, subject)
    assert (result.status, result.bound < 1e-3) == ("pass", True), result.message


@pytest.mark.parametrize("fixed", [ADAM, CLIPS, ADAM | CLIPS], ids=["adam", "clips", "both"])
def test_half_a_percent_in_the_gradient_fails(fixed):
    assert run("objective/one-step", Adapter(fixed, report=with_moments)).status == "pass"
    result = run("objective/one-step", Adapter(fixed, TooLarge, report=with_moments))
    assert (result.status, result.stage) == ("fail", "update")
    assert "factor of 1.005" in result.cause


@pytest.mark.parametrize(
    "tamper",
    [
        lambda options: {"learning_rate": 1.005 * options["learning_rate"]},
        lambda options: {"adam_beta2": 0.9},
        lambda options: {"adam_epsilon": 1e-5},
        lambda options: {"lr_scheduler_type": "linear"},
    ],
    ids=["rate", "beta2", "epsilon", "schedule"],
)
def test_the_step_is_held_to_adams_formula(tamper):
    result = run("rewards/streamed", streaming(Adapter(ADAM, tamper=tamper)))
    assert (result.status, result.stage) == ("fail", "update")
    assert "did not move as AdamW's formula says" in result.cause


def streaming(subject):
    subject.conformance["supports"] = ["grpo", "streaming"]
    return subject


def test_moments_that_are_lost_between_steps_fail():
    class Forgets(reference.GRPOTrainer):
        def step(self):
            self.optimizer.state.clear()
            return super().step()

    assert run("rewards/streamed", streaming(Adapter(ADAM, Forgets))).status == "fail"


def test_moments_may_be_given_by_name():
    def by_name(report, model, log, moments):
        report(model, log, moments={name: moments.by_weight[each] for name, each in model.named_parameters()})

    def misnamed(report, model, log, moments):
        report(model, log, moments={"head": torch.zeros(1)})

    assert run("objective/one-step", Adapter(ADAM, report=by_name)).status == "pass"
    assert "'head' is none" in run("objective/one-step", Adapter(ADAM, report=misnamed)).message


@pytest.mark.parametrize("given", [lambda moments: None, list], ids=["none", "unnamed"])
def test_adam_without_moments_is_told_what_to_report(given):
    subject = Adapter(ADAM, report=lambda report, model, log, moments: report(model, log, moments=given(moments)))
    result = run("objective/one-step", subject)
    assert (result.status, "moments=optimizer" in result.message) == ("unsupported", True)


def test_clipping_without_a_logged_norm_leaves_the_size_not_checked():
    subject = Adapter(CLIPS, TooLarge, report=lambda report, model, log, _: report(model, {"loss": log["loss"]}))
    result = run("objective/one-step", subject)
    assert (result.status, "Log grad_norm" in result.not_checked["gradient"]) == ("pass", True)


def test_a_scenario_about_a_fixed_value_keeps_its_controls():
    assert run("masks/truncated", Adapter({"mask_truncated_completions": True})).status == "pass"


def test_a_subclass_of_trl_may_have_only_adam():
    class OnlyAdam(trl.GRPOTrainer):
        conformance = {"fixed": ADAM | CLIPS}

    assert run("objective/kl", TrlSubject(OnlyAdam)).status == "pass"


def test_an_adapter_gets_only_what_it_takes_and_no_job_that_it_cannot_run():
    jobs = []
    subject = Adapter({}, tamper=lambda options: jobs.append(dict(options)) or {})
    subject.conformance["takes"] = takes = set(BASE.options) - {"top_k", "seed"}
    refused = run("logprobs/unfiltered", subject)
    assert (refused.status, "no option top_k" in refused.message, jobs) == ("unsupported", True, [])
    assert run("objective/one-step", subject).status == "pass"
    assert set(jobs[0]) == takes


def test_a_fork_whose_config_lacks_an_option_runs_the_other_scenarios(tmp_path):
    fork = import_fork(tmp_path, Edit("config.py", "    top_k: int = 0\n", "    top_k = 0\n"))
    assert run("objective/one-step", ReferenceSubject(fork.GRPOTrainer)).status == "pass"
    assert "needs top_k=5" in run("logprobs/unfiltered", ReferenceSubject(fork.GRPOTrainer)).message


def test_so_does_a_subclass_of_trl():
    def as_trl(config):
        return trl.GRPOConfig(**{name: value for name, value in vars(config).items() if value != "unset"})

    class NoTopK(trl.GRPOTrainer):
        config_class = make_dataclass(
            "Config", [(each.name, object, "unset") for each in fields(trl.GRPOConfig) if each.name != "top_k"]
        )

        def __init__(self, args, **others):
            super().__init__(args=as_trl(args), **others)

    assert run("objective/one-step", TrlSubject(NoTopK)).status == "pass"
    assert "needs top_k=5" in run("logprobs/unfiltered", TrlSubject(NoTopK)).message
