"""The catalogue on the trainers that need no XLA, and the suite's verdicts on subjects that misbehave."""

import math
from dataclasses import replace

import pytest
import torch

import reference
from conformance import Unsupported
from conformance.api.capabilities import Capabilities
from conformance.api.declaration import Declaration
from conformance.api.settings import Settings, environment
from conformance.checks.dispatch import judge
from conformance.checks.graphs import first_excess
from conformance.compare.controls import CONTROL_MARGINS, is_proved_by_the_tests
from conformance.subjects import ABOUT_TUNING, load_subject
from conformance.subjects.neuron import NeuronSubject
from conformance.subjects.reference import ReferenceSubject
from grpo_cli.check import parser, settings_for
from proofs.forks import import_fork
from scenarios import CATALOGUE
from scenarios.kinds import Parity
from scenarios.runs import BASE

REFERENCE = ReferenceSubject(reference.GRPOTrainer)
DAPO = CATALOGUE["objective/dapo"]


class Adapter:
    def __init__(self, train, **attributes):
        vars(self).update(attributes, train=train)


OFF_XLA = {name: each for name, each in CATALOGUE.items() if not name.startswith(("graphs/", "trainium/"))}
LACKED_BY_THE_REFERENCE = ("evaluation/", "models/router-loss", "models/activated-lora")
NOT_FOR_THE_REFERENCE = ("sharding/zero1", "sync/overlap", *ABOUT_TUNING, *LACKED_BY_THE_REFERENCE)
# The trainers share one vLLM client, and `grpo-check xla --full` gives it every server fault. In these the trainer
# has a part too: it sends its weights again, merges its adapter, or saves before it stops.
FAULTS_THAT_REACH_THE_TRAINER = ("sync/killed", "sync/no-adapters", "sync/stale")
# The static-shape trainer has one code path for all its back ends, but for these.
SPECIFIC_TO_EAGER = (
    *ABOUT_TUNING,
    "sharding/",
    "offload/",
    "sync/full",
    "sync/adapter",
    "sync/merged",
    "sync/fsdp-merged",
)


def judge_with_controls(*arguments):
    with environment(Settings(proves_soundness=True).as_environment()):
        return judge(*arguments)


def cases(is_routine):
    return [
        name if is_routine(each) and not each.full_only else pytest.param(name, marks=pytest.mark.evidence)
        for name, each in OFF_XLA.items()
    ]


@pytest.mark.parametrize(
    "name", cases(lambda each: not getattr(each, "trouble", None) or each.id in FAULTS_THAT_REACH_THE_TRAINER)
)
def test_the_reference_conforms_and_the_scenario_is_sound(name):
    result = judge_with_controls(CATALOGUE[name], REFERENCE, "reference")
    assert result.status == ("unsupported" if name.startswith(NOT_FOR_THE_REFERENCE) else "pass"), result.message
    assert name not in ABOUT_TUNING or "tuning" in result.not_checked, result.message


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, each in CATALOGUE.items()
        if isinstance(each, Parity)
        and is_proved_by_the_tests(each, Declaration())
        and (name not in OFF_XLA or name.startswith(NOT_FOR_THE_REFERENCE))
        and name not in ABOUT_TUNING  # The reference runs these, controls and all.
    ],
)
def test_a_scenario_that_the_reference_cannot_run_is_sound_on_one_device(name):
    result = judge_with_controls(replace(CATALOGUE[name], run=CATALOGUE[name].run.plainly()), REFERENCE)
    assert result.status == "pass", result.message


@pytest.mark.parametrize(
    "name", cases(lambda each: each.core or each.run.options["bf16"] or each.id.startswith(SPECIFIC_TO_EAGER))
)
def test_the_static_trainer_conforms_in_eager_mode(name):
    result = judge(CATALOGUE[name], NeuronSubject("eager"), "eager")
    assert result.status == "pass", result.message


def test_controls_are_run_unless_the_tests_have_proved_that_very_run(monkeypatch):
    monkeypatch.setitem(CONTROL_MARGINS, "fp32", math.inf)  # Any control that is run now falls short.
    declaring = Adapter(REFERENCE.train, conformance={"options": {"epsilon": 0.3}})
    assert judge(DAPO, REFERENCE).status == "pass"
    assert "not reached" in judge_with_controls(DAPO, REFERENCE).message
    assert "not reached" in judge(replace(DAPO), REFERENCE).message
    assert "not reached" in judge(DAPO, declaring).message
    assert "not reached" in judge(CATALOGUE["logprobs/mistral"], REFERENCE).message


def test_the_command_runs_the_controls_of_scenarios_that_are_chosen_by_name():
    assert settings_for(parser().parse_args(["xla", "-k", "tanh"])).proves_soundness
    assert not settings_for(parser().parse_args(["xla"])).proves_soundness


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({}, Capabilities()),
        ({"device": torch.device("xla")}, Capabilities("xla")),
        ({"spmd": True}, Capabilities(spmd=True, gathers_in_graphs=True)),
        ({"spmd": True, "gathers_in_graphs": False}, Capabilities(spmd=True)),
    ],
)
def test_capabilities_are_read_from_an_adapters_attributes(attributes, expected):
    assert Capabilities.of(Adapter(None, **attributes)) == expected


def test_a_fork_under_another_name_conforms(tmp_path):
    result = judge(DAPO, ReferenceSubject(import_fork(tmp_path).GRPOTrainer))
    assert result.status == "pass"
    assert result.details["stages"] == ["masks", "rewards", "advantages", "log-probs", "loss", "gradient", "update"]


def test_weights_and_a_log_are_enough_to_be_caught():
    def train(job):
        report = job.report
        job.report = lambda model, log, *_: report(model, {"loss": log["loss"]})
        job.options["learning_rate"] *= 1.001
        REFERENCE.train(job)

    result = judge(DAPO, Adapter(train))
    assert (result.status, result.stage) == ("fail", "update")
    assert "1.001 times the right size" in result.message


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda job: None, "called 0 times"),
        (lambda job: job.report({}, {"loss": 0}), "has no weight"),
        (lambda job: job.report(job.load_model(), {"loss": 0}), "0 completions were rewarded"),
    ],
)
def test_a_subject_that_does_not_train_fails(train, message):
    result = judge(DAPO, Adapter(train))
    assert result.status == "fail"
    assert message in result.message


@pytest.mark.parametrize(
    ("train", "kind"), [(lambda job: 1 / 0, "ZeroDivisionError"), (lambda job: exit(0), "SystemExit")]
)
def test_a_subject_that_raises_is_an_error_with_its_traceback(train, kind):
    result = judge(DAPO, Adapter(train))
    assert (result.status, result.stage) == ("error", "run")
    assert result.message.startswith(kind)
    assert result.details["ended_by"] == kind
    assert "test_judging.py" in result.details["traceback"]


def test_only_other_peoples_subjects_may_decline():
    def decline(job):
        raise Unsupported("not today")

    assert judge(DAPO, Adapter(decline), "mine.py:Mine").status == "unsupported"
    assert judge(DAPO, Adapter(decline), "xla").status == "fail"


@pytest.mark.parametrize(
    ("scenario", "message"),
    [
        (Parity("x/y", "", BASE.but(learning_rate=1e-5), {}), "too wide"),
        (Parity("x/y", "", BASE.but(learning_rate=0.0), {}), "moves no weight"),
        (Parity("x/y", "", BASE, {"no clipping": BASE.but(epsilon=9.0)}), "not reached"),
    ],
)
def test_a_scenario_that_could_not_fail_is_an_error(scenario, message):
    result = judge(scenario, REFERENCE)
    assert result.status == "error"
    assert message in result.message


def test_a_ratio_near_a_clip_threshold_is_an_error(monkeypatch):
    monkeypatch.setattr("conformance.compare.controls.THRESHOLD_MARGIN", 0.1)
    assert "near a threshold" in judge(replace(CATALOGUE["objective/clip"], controls={}), REFERENCE).message


def test_a_quantile_among_equal_entropies_is_an_error():
    """The first tokens of a group all have the same one."""
    assert "near a threshold" in judge(Parity("x/y", "", BASE.but(top_entropy_quantile=0.41), {}), REFERENCE).message


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        ({}, None),
        ({"compiles": [0, 0]}, "compiles"),
        ({"compiles": [9, 0]}, "compiles"),
        ({"compiles": [1, 1]}, "compiles"),
        ({"fallbacks": ["aten::nonzero"]}, "fallbacks"),
        ({"reads": [3, 4]}, "reads"),
        ({"setup_reads": 2}, "reads"),
        ({"padding": 0.34}, "padding"),
        ({"padding": 0.0, "padding_by_step": [0.0, None, 0.34]}, "padding"),
    ],
)
def test_each_graph_limit_can_fail(change, stage):
    counts = {"compiles": [8, 0], "reads": [3, 3], "setup_reads": 1, "fallbacks": [], "padding": 0.33}
    counts |= {"compiles_counted": True, "padding_by_step": [1.0, 0.33]} | change
    finding = first_excess(CATALOGUE["graphs/one-bucket"], counts)
    assert (finding and finding.stage) == stage


def test_a_wrong_log_with_a_right_update_is_called_that():
    def train(job):
        report = job.report
        job.report = lambda model, log, *_: report(model, {"loss": 7})
        REFERENCE.train(job)

    result = judge(DAPO, Adapter(train))
    assert (result.status, result.stage) == ("fail", "loss")
    assert "Every update is right" in result.message


def test_a_subclass_of_the_static_trainer_needs_no_adapter(tmp_path):
    (tmp_path / "mine.py").write_text("from neuron_impl import NeuronGRPOTrainer\nclass Mine(NeuronGRPOTrainer): ...")
    assert judge(DAPO, load_subject(f"{tmp_path}/mine.py:Mine")).status == "pass"
