"""Subjects that differ on purpose: conventions, functions of their own, and functions alone."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import evidence

import reference
from conformance.api.results import CannotRun
from conformance.checks.dispatch import judge
from conformance.compare.patterns import tensor_pattern
from conformance.subjects import load_subject
from conformance.subjects.declarations import declaration_of
from conformance.subjects.functions import FunctionsSubject
from conformance.subjects.neuron import NeuronSubject
from conformance.subjects.reference import ReferenceSubject
from conformance.subjects.trl.trainer import TrlSubject
from neuron_impl.algorithm import losses
from proofs.forks import FAULTS, Edit, edit, import_fork, write_fork
from scenarios import CATALOGUE

ROOT = Path(__file__).parents[2]


def status(scenario, subject):
    result = judge(CATALOGUE[scenario], subject)
    return result.status if result.status in ("pass", "unsupported") else f"{result.status} at {result.stage}"


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


class Adapter:
    """The reference, with options that it does not own up to."""

    def __init__(self, hidden, **declared):
        self.hidden, self.conformance = hidden, declared

    def train(self, job):
        job.options |= self.hidden
        ReferenceSubject(reference.GRPOTrainer).train(job)


@pytest.mark.parametrize(
    ("scenario", "convention"),
    [
        ("rewards/tiny-spread", {"std_epsilon": 1e-8}),
        ("rewards/tiny-spread", {"std_correction": 0, "std_epsilon": 1e-6}),
        ("objective/one-step", {"std_correction": 0, "std_epsilon": 1e-6}),
        ("objective/kl-uncorrected", {"kl_estimator": "k2"}),
        ("objective/kl-uncorrected", {"kl_estimator": "k1"}),
        ("objective/kl-far-apart", {"kl_clamp": 10.0}),
        ("objective/adamw", {"decay_all_weights": True}),
        ("masks/truncated", {"truncated_in_baseline": False}),
        ("masks/truncated-per-completion", {"empty_in_mean": False}),
        ("metrics/micro-batches", {"metrics_by_micro_batch": True}),
    ],
    ids=str,
)
def test_a_convention_is_named_and_then_held_to(scenario, convention):
    undeclared = judge(CATALOGUE[scenario], Adapter(convention))
    assert (undeclared.status, undeclared.details["convention"]) == ("fail", convention)
    assert repr(undeclared.details["convention"]) in undeclared.cause
    assert status(scenario, Adapter(convention, **convention)) == "pass"
    assert status(scenario, Adapter({}, **convention)).startswith("fail")


def test_a_kl_clamp_after_the_ratio_is_told_from_one_before_it():
    far = CATALOGUE["objective/kl-far-apart"]
    scenario = replace(far, run=far.run.but(use_bias_correction_kl=True))
    late = {"kl_clamp": 10.0, "kl_clamp_after_ratio": True}
    assert judge(scenario, Adapter(late)).details["convention"] == late
    assert judge(scenario, Adapter(late, **late)).status == "pass"
    assert judge(scenario, Adapter(late, kl_clamp=10.0)).status == "fail"


def test_an_option_that_a_subject_always_has_is_named():
    options = {"use_bias_correction_kl": False}
    assert judge(CATALOGUE["objective/lora-kl"], Adapter(options)).details["convention"] == {"options": options}
    assert status("objective/lora-kl", Adapter(options, options=options)) == "pass"
    assert status("objective/kl", Adapter(options, options=options)) == "fail at gradient"


def test_a_shuffle_is_named_and_replayed():
    subject = TrlSubject()
    assert status("objective/rollout-over-two-steps", subject) == "pass"
    subject.conformance["micro_batches"] = "in order"
    result = judge(CATALOGUE["objective/rollout-over-two-steps"], subject)
    assert result.details["convention"] == {"micro_batches": "observed"}


def test_a_replayed_order_does_not_excuse_a_row_that_is_trained_on_twice():
    class Twice(reference.GRPOTrainer):
        conformance = {"micro_batches": "observed"}

        def micro_batch_rows(self):
            return super().micro_batch_rows()[:1] * 2

    assert status("objective/rollout-over-two-steps", ReferenceSubject(Twice)) == "fail at masks"


def test_a_shuffle_that_cannot_be_seen_is_unsupported_only_where_it_matters():
    class Blind(Adapter):
        def train(self, job):
            report = job.report
            job.report = lambda model, log, *_: report(model, log)
            super().train(job)

    subject = Blind({}, micro_batches="observed")
    assert status("objective/bnpo", subject) == "unsupported"
    assert status("invariance/micro-batches-dapo", subject) == "pass"


def test_gmpo_is_green_as_intended_and_red_with_a_masking_fault():
    gmpo = load_subject(f"{ROOT}/examples/gmpo.py:GMPO").trainer_class

    class Undeclared(gmpo):
        conformance = {}

    class Faulty(gmpo):
        def _compute_loss(self, model, inputs):
            return super()._compute_loss(model, {name: each for name, each in inputs.items() if name != "tool_mask"})

    assert [status(each, TrlSubject(gmpo)) for each in ("objective/clip", "masks/tool-tokens")] == ["pass", "pass"]
    assert status("objective/sapo", TrlSubject(gmpo)) == "unsupported"  # GMPO ignores it, so a pass would mislead.
    assert status("objective/clip", TrlSubject(Undeclared)).startswith("fail")
    assert status("masks/tool-tokens", TrlSubject(Faulty)).startswith("fail")


def write_variant(folder):
    """As docs/guide/fork.md says to."""
    write_fork(folder)
    _, term, declaration = blocks_of("guide/fork.md")
    with (folder / "losses.py").open("a") as file:
        file.write("\n\n" + term)
    edit(folder / "trainer.py", "class Trainer:\n", declaration)


@pytest.mark.parametrize(("name", "subject"), [evidence("reference", "reference"), ("my_grpo", "my_grpo:GRPOTrainer")])
def test_a_fork_is_green_as_intended_and_red_with_a_masking_fault(name, subject, tmp_path):
    def check():
        command = [Path(sys.executable).with_name("grpo-check"), subject, "-k", "objective/cispo or masks/truncated-kl"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    write_variant(tmp_path / name)
    green = check()
    assert green.returncode == 0, green.stdout + green.stderr
    assert "(held to its own objective): 3 pass." in green.stdout
    edit(tmp_path / name / "trainer.py", "mask_BT &= finished_B[:, None]", "mask_BT[:, 1:] &= finished_B[:, None]")
    red = check()
    assert red.returncode == 1
    assert re.search(r"masks/truncated-kl +FAIL +masks", red.stdout)


def test_a_loss_is_added_with_one_function_in_each_trainer_and_one_scenario():
    from conformance.oracle import load as oracle
    from scenarios.topics import objective

    term = blocks_of("guide/fork.md")[1]
    static_term, entry = blocks_of("guide/develop.md")
    for module, source in ((oracle.module("losses"), term), (losses, static_term)):
        exec(source, dict(vars(module)))
    try:
        scenario = eval(entry, dict(vars(objective)))
        assert judge(scenario, NeuronSubject("xla")).status == "pass"
        losses.LOSS_TYPES["tanh"] = losses.LOSS_TYPES["sapo"]
        assert judge(scenario, NeuronSubject("eager")).status == "fail"
    finally:
        del losses.LOSS_TYPES["tanh"], oracle.module("losses").LOSS_TYPES["tanh"]


def test_own_advantages_with_an_option_of_their_own(tmp_path):
    def by_median(groups, options):
        return options.gain * (groups.rewards_PG - groups.rewards_PG.nanmedian(1, True).values).nan_to_num()

    fork = import_fork(tmp_path, Edit("config.py", "    delta:", "    gain: float = 1.0\n    delta:"))

    class Median(fork.GRPOTrainer):
        conformance = {"advantages": by_median, "options": {"gain": 2.0}}

        def advantages(self, groups):
            return by_median(groups, self.args)

    assert status("objective/clip", ReferenceSubject(Median)) == "pass"
    assert status("rewards/scale-none", ReferenceSubject(Median)) == "unsupported"
    fork.GRPOTrainer.conformance = Median.conformance
    assert status("objective/clip", ReferenceSubject(fork.GRPOTrainer)) == "fail at advantages"


def test_functions_alone_are_checked_where_they_can_be():
    class Right:
        def objective(self, batch, options):
            ratio = batch.log_ratio_BT.exp()
            return -(ratio * batch.advantages_B1)[batch.mask_BT].sum() / batch.mean_tokens

    class Wrong(Right):
        def advantages(self, groups, options):
            return groups.rewards_PG - groups.rewards_PG.mean()

    assert status("objective/dapo", FunctionsSubject(Wrong())) == "pass"
    assert status("objective/clip", FunctionsSubject(Right())) == "fail at loss"
    assert status("rewards/scale-none", FunctionsSubject(Wrong())) == "fail at advantages"
    assert status("rewards/scale-none", FunctionsSubject(Right())) == "unsupported"
    assert status("logprobs/temperature", FunctionsSubject(Wrong())) == "unsupported"


def test_a_function_that_returns_the_wrong_shape_is_told_so():
    result = judge(CATALOGUE["objective/dapo"], Adapter({}, objective=lambda batch, options: batch.log_probs_BT))
    assert result.status == "error"
    assert "`objective` must return a tensor of shape [], not one of shape [8, 8]" in result.message


def test_a_trainer_that_only_sums_in_another_order_passes():
    class Backwards(reference.GRPOTrainer):
        """A completion at a time, from the last, with its rewards in fp32 and added up from the end."""

        def advantages(self, groups):
            rewards_PG = groups.rewards_PG.float()
            centred_PG = rewards_PG - sum(reversed(rewards_PG.T))[:, None] / rewards_PG.shape[1]
            return centred_PG / (rewards_PG.std(1, keepdim=True) + 1e-4)

        def log_probs(self, prompt_ids, completion_ids, *rest):
            pairs = list(zip(prompt_ids, completion_ids, strict=True))[::-1]
            rows = [reference.GRPOTrainer.log_probs(self, [prompt], [tokens], *rest) for prompt, tokens in pairs]
            pad = torch.nn.utils.rnn.pad_sequence
            return tuple(pad([row[kind][0] for row in rows[::-1]], batch_first=True) for kind in (0, 1))

    hard = [
        "objective/kl",
        "objective/far-apart",
        "objective/vespo",
        "objective/entropy-quantile",
        "logprobs/long-rows",
    ]
    hard += ["rewards/large-offset", "rewards/outlier", "rewards/tiny-spread", "rewards/flat-group"]
    assert {each: status(each, ReferenceSubject(Backwards)) for each in hard} == dict.fromkeys(hard, "pass")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("A gradient half a percent too large", "A constant factor of 1.005."),
        ("Divided twice by the accumulation", "which here is 1 / gradient_accumulation_steps"),
        ("An update scaled by accumulation over generation steps", "(steps_per_generation / gradient_accumulation"),
        ("Logits not shifted", "A shift by one token"),
        ("The stop token not trained on", "one token early"),
        ("Tokens after the stop kept", "after the stop are kept"),
        ("BOS twice in a chat", "BOS is added twice"),
        ("No optimizer step", "Every value is zero"),
        ("Weights turned to NaN", "0/0"),
        ("Scoring without the temperature", "the run with temperature 1"),
        ("The optimizer not resumed", "the checkpoint leaves out"),
        ("Variance over n", "{'std_correction': 0}"),
    ],
)
def test_the_likely_cause_is_named(fault, cause, tmp_path):
    fault = FAULTS[fault]
    subject = ReferenceSubject(import_fork(tmp_path, fault.edit).GRPOTrainer)
    assert cause in judge(CATALOGUE[fault.scenario], subject).cause


def test_a_small_wrong_tensor_is_not_called_a_multiple_of_the_right_one():
    assert (
        tensor_pattern(torch.tensor([0.001, 0.002]), torch.tensor([1.0, 0.0]), CATALOGUE["objective/kl"].run.options)
        == ""
    )


def test_no_cause_is_made_up(tmp_path):
    fault = FAULTS["KL the wrong way round"]
    subject = ReferenceSubject(import_fork(tmp_path, fault.edit).GRPOTrainer)
    result = judge(CATALOGUE[fault.scenario], subject)
    assert (result.status, result.cause) == ("fail", "")


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"std_epsilom": 1e-6}, "Did you mean std_epsilon"),
        ({"std_correction": 2}, "std_correction=2"),
        ({"kl_estimator": "k4"}, "one of 'k3'"),
        ({"supports": "rloo"}, "a list of some of"),
        ({"objective": "mine"}, "a function"),
        ({"options": {"learning_rate": 1}}, "each scenario must set"),
        ({"options": {"beta": -1}}, "beta=-1"),
        ({"options": {"loss_type": "mine"}}, "Give its `objective`"),
    ],
)
def test_a_bad_declaration_is_refused(declared, message):
    with pytest.raises(CannotRun, match=re.escape(message)):
        declaration_of(Adapter({}, **declared))
