"""The suite's judgements, apart from the command."""

from dataclasses import replace

import pytest

import reference
from conformance import Unsupported
from conformance.checks.dispatch import judge
from conformance.checks.graphs import first_excess
from conformance.subjects import load_subject
from conformance.subjects.neuron import NeuronSubject
from conformance.subjects.reference import ReferenceSubject
from proofs.forks import import_fork
from scenarios import CATALOGUE
from scenarios.kinds import Parity
from scenarios.runs import BASE

REFERENCE = ReferenceSubject(reference.GRPOTrainer)
DAPO = CATALOGUE["objective/dapo"]


class Adapter:
    def __init__(self, train):
        self.train = train


@pytest.mark.parametrize("name", ["reference", "eager"])
@pytest.mark.parametrize(
    "scenario", [name for name, each in CATALOGUE.items() if not name.startswith(("graphs", "trainium"))]
)
def test_the_subjects_that_are_not_on_xla_conform(name, scenario):
    result = judge(CATALOGUE[scenario], REFERENCE if name == "reference" else NeuronSubject(name), name)
    is_lacking = name == "reference" and scenario.startswith(("sharding/zero1", "sync/overlap"))
    assert result.status == ("unsupported" if is_lacking else "pass"), result.message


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
        ({"padding": 0.34}, "padding"),
    ],
)
def test_each_graph_limit_can_fail(change, stage):
    counts = {"compiles": [8, 0], "reads": [3, 3], "fallbacks": [], "padding": 0.33} | change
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
