"""Judging in bf16: what rounding averages out, what it flips, and the catalogue under --bf16."""

import pytest
import torch

import reference
from conformance.api.declaration import Declaration
from conformance.api.settings import Settings, environment
from conformance.checks.dispatch import judge
from conformance.compare.stages import comparison_for
from conformance.fixtures.runs import observe
from conformance.oracle.rounding import Rounding
from conformance.oracle.run import by_oracle
from conformance.subjects.neuron import NeuronSubject
from conformance.subjects.reference import ReferenceSubject
from reference.trainer import Trainer
from scenarios import CATALOGUE
from scenarios.kinds import Model, Parity
from scenarios.recordings import Recording
from scenarios.runs import ADAM, BASE, KL, LORA, TWICE

REFERENCE = ReferenceSubject(reference.GRPOTrainer)
BF16 = CATALOGUE["objective/bf16"]


def scaling(factor, part="", steps=range(99)):
    """A trainer whose gradient is off by `factor`, in bf16 only."""

    class Scaling(Trainer):
        def clip_gradients(self):
            for name, weight in self.weights.items():
                if self.args.bf16 and part in name and self.state.global_step in steps:
                    weight.grad *= factor
            return super().clip_gradients()

    return ReferenceSubject(Scaling)


def judge_in_bf16(name, *arguments):
    with environment(Settings(bf16=True).as_environment()):
        return judge(CATALOGUE[name], *arguments)


@pytest.mark.parametrize("factor", [0.98, 1.02])
def test_two_percent_of_scale_fails_and_the_cause_names_the_factor(factor):
    assert judge(CATALOGUE["objective/kl"], scaling(factor)).status == "pass"
    result = judge(BF16, scaling(factor))
    assert (result.status, result.stage) == ("fail", "update")
    assert float(result.cause.removeprefix("A constant factor of about ").rstrip(".")) == pytest.approx(
        factor, abs=6e-3
    )


@pytest.mark.parametrize(
    ("subject", "where"),
    [
        (scaling(1.05, part="layers.1.mlp.up_proj"), "of model.layers.1.mlp.up_proj.weight"),
        (scaling(0.96, steps=[2]), "of step 3"),
    ],
)
def test_a_factor_in_one_tensor_or_one_step_is_located(subject, where):
    result = judge(BF16, subject)
    assert result.status == "fail"
    assert result.cause.endswith(f"It is only in the update {where}.")


def test_a_large_factor_is_named_after_the_option_that_it_equals():
    result = judge(BF16, scaling(0.25))
    assert (result.status, result.stage) == ("fail", "gradient")
    assert "1 / num_generations" in result.cause


def test_another_direction_is_not_called_a_factor():
    class BySign(Trainer):
        def advantages(self, groups):
            return super().advantages(groups).sign()

    result = judge(BF16, ReferenceSubject(BySign))
    assert result.status == "fail"
    assert "factor" not in result.cause


@pytest.mark.parametrize(
    "run",
    [
        BASE.but(num_generations=2, per_device_train_batch_size=2, recording=Recording(completion_lengths=(2, 1, 3))),
        TWICE.but(learning_rate=0.03),
        BASE.but(top_entropy_quantile=0.6),
        ADAM.but(adam_epsilon=1e-8, learning_rate=1e-3, max_steps=1),
    ],
    ids=["three tokens", "ratios around the clip", "an entropy quantile", "Adam's signs"],
)
def test_other_roundings_raise_no_alarm(run):
    scenario = Parity("x/y", "", run.but(bf16=True), {}, metrics=("grad_norm", "clip_ratio/region_mean"))
    found = observe(REFERENCE, scenario.run)
    comparison = comparison_for(scenario, Declaration(), found)
    for draw in range(10, 22):
        other = by_oracle(scenario.run, Declaration(), found, Rounding(draw), fp64=False)
        assert not torch.equal(other.steps[0].weights["lm_head.weight"], found.steps[0].weights["lm_head.weight"])
        assert [finding.message for finding in comparison.findings(other) if finding.fails] == []


@pytest.mark.parametrize("name", ["objective/kl", "objective/rloo", "invariance/micro-batches-grpo"])
def test_the_flag_runs_a_scenario_in_bf16(name):
    result = judge_in_bf16(name, NeuronSubject("eager"), "eager")
    assert (result.status, result.details["precision"]) == ("pass", "bf16"), result.message


def test_large_ratios_at_the_clip_raise_no_alarm():
    """Whether bf16 can decide this depends on how near the subject's own rounding leaves a token to the clip."""
    result = judge_in_bf16("objective/clip", NeuronSubject("eager"), "eager")
    assert result.status == "pass" or result.message.startswith("Agrees, but in bf16"), result.message


def test_a_trainer_that_has_only_bf16_is_checked_in_it():
    class OnlyBf16:
        def train(self, job):
            job.options["bf16"] = True
            REFERENCE.train(job)

    class Declaring(OnlyBf16):
        conformance = {"precision": "bf16"}

    assert judge(CATALOGUE["objective/dapo"], OnlyBf16()).status == "fail"
    assert judge(CATALOGUE["objective/dapo"], Declaring()).status == "pass"


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("objective/bnpo", "much the same with 'one mean over the rollout'"),
        ("objective/entropy-quantile", "too wide for bf16"),
        ("sync/stale", "A faulty server is not checked in bf16"),
        ("sync/full", "Weight sync is not checked in bf16"),
        (next(name for name in CATALOGUE if name.startswith("sampling/")), "Sampling is not checked in bf16"),
    ],
)
def test_what_bf16_cannot_show_is_unsupported_even_for_a_built_in_subject(name, reason):
    result = judge_in_bf16(name, REFERENCE, "reference")
    assert result.status == "unsupported"
    assert reason in result.message


def test_a_mixture_of_experts_is_not_judged_in_bf16():
    model = Model("mixtral").but(num_local_experts=4, num_experts_per_tok=2, router_aux_loss_coef=0.0)
    result = judge(Parity("x/y", "", BASE.but(bf16=True, model=model), {}), REFERENCE)
    assert result.status == "unsupported"
    assert "another expert" in result.message


def test_a_metric_that_is_below_the_rounding_is_not_counted_as_checked():
    run = KL.but(bf16=True, model=LORA, learning_rate=0.05, max_steps=2)
    result = judge(Parity("x/y", "", run, {}, metrics=("kl", "entropy")), REFERENCE)
    assert (result.status, result.not_checked["metrics"]) == ("pass", "Lost in the rounding of bf16: kl.")


def test_a_fault_still_fails_where_a_pass_would_show_nothing():
    assert judge_in_bf16("objective/bnpo", scaling(1.05)).status == "fail"
