"""A pass counts only where the subject's run reached the scenario's case."""

from dataclasses import replace

import pytest
import trl

import reference
from conformance.api.job import Step
from conformance.api.results import Result
from conformance.checks.dispatch import judge
from conformance.checks.evidence import EVIDENCE, Witness, weigh
from conformance.checks.graphs import not_counted
from conformance.fixtures.folders import new_folder
from conformance.fixtures.observation import Observation
from conformance.subjects.loaded import LoadedSubject
from conformance.subjects.reference import ReferenceSubject
from conformance.subjects.trl.trainer import TrlSubject
from scenarios import CATALOGUE
from scenarios.evidence import OF_A_PART, OF_THE_POINT, evidence_for
from scenarios.kinds import Model, Parity, Sync
from scenarios.vocabulary import EOS

REFERENCE = ReferenceSubject(reference.GRPOTrainer)


class Changed:
    """The reference, on a job that is changed first."""

    def __init__(self, change=lambda job: None, **attributes):
        self.change, self.conformance = change, REFERENCE.conformance
        vars(self).update(attributes)

    def train(self, job):
        self.change(job)
        REFERENCE.train(job)


def only_rescales(control, run):
    run, control = run.plainly(), control.plainly()
    differing = {
        name for name in {*run.options, *control.options} if run.options.get(name) != control.options.get(name)
    }
    is_same_input = (run.model, run.recording, run.rewards) == (control.model, control.recording, control.rewards)
    return is_same_input and differing <= {"learning_rate", "bf16"}


def test_no_scenario_rests_on_a_rescaled_step_alone():
    resting = [
        name
        for name, each in CATALOGUE.items()
        if isinstance(each, Parity)
        and not isinstance(each, Sync)  # Its check sets the server's log-probs against each older version.
        and all(only_rescales(control, each.same_as or each.run) for control in each.controls.values())
        and not evidence_for(name, OF_THE_POINT)
    ]
    assert resting == []


def test_each_entry_names_a_function_and_a_scenario():
    assert {*OF_THE_POINT, *OF_A_PART} == set(EVIDENCE)
    for pattern in " ".join([*OF_THE_POINT.values(), *OF_A_PART.values()]).split():
        assert any(evidence_for(name, {"any": pattern}) for name in CATALOGUE), pattern


def ignoring(option):
    return lambda job: job.options.update({option: False})


def unwrapped(job):
    job.wrappers = ()


def saving_elsewhere():
    kept = str(new_folder())
    return lambda job: setattr(job, "output_dir", kept)


@pytest.mark.parametrize(
    ("scenario", "change", "part"),
    [
        ("rewards/shuffled", ignoring("shuffle_dataset"), "shuffling"),
        ("offload/full", ignoring("activation_offloading"), "offloading"),
        ("offload/checkpointed", ignoring("activation_offloading"), "offloading"),
        ("offload/names", unwrapped, "wrappers"),
        ("resume/lora", saving_elsewhere(), "resuming"),
        ("sync/merged", lambda job: job.options.update(vllm_sync="adapter"), "merging"),
    ],
)
def test_a_subject_that_goes_round_the_case_is_not_checked(scenario, change, part):
    assert judge(CATALOGUE[scenario], Changed()).status == "pass"
    result = judge(CATALOGUE[scenario], Changed(change))
    assert (result.status, list(result.not_checked)) == ("unsupported", [part]), result.message
    assert result.remedy


@pytest.mark.parametrize(
    ("scenario", "applied", "expected"),
    [
        ("invariance/small-rows", [], ("unsupported", "tuning")),
        ("invariance/small-rows", ["max_row_tokens"], ("pass", "tuning")),
        ("invariance/small-rows", ["max_row_tokens", "logit_chunk_tokens"], ("pass",)),
        ("logprobs/long-rows", [], ("pass", "tuning")),
    ],
)
def test_tuning_counts_where_the_subject_says_that_it_applies_it(scenario, applied, expected):
    assert weighed(scenario, applies_tuning=applied) == expected


def test_a_built_in_subject_may_not_go_round_it():
    assert judge(CATALOGUE["offload/full"], Changed(ignoring("activation_offloading")), "eager").status == "fail"


@pytest.mark.parametrize(
    ("scenario", "change", "part"),
    [
        ("objective/bf16-small-step", {"learning_rate": 0.5}, "update"),
        ("logprobs/attention-dropout-disabled", {"model": Model()}, "dropout"),
    ],
)
def test_a_scenario_that_has_lost_its_case_is_not_checked(scenario, change, part):
    scenario = CATALOGUE[scenario]
    assert judge(scenario, REFERENCE).status == "pass"
    result = judge(replace(scenario, run=scenario.run.but(**change), controls={}), REFERENCE)
    assert (result.status, list(result.not_checked)) == ("unsupported", [part]), result.message


def test_a_subject_that_ignores_bf16_is_not_checked_in_it():
    result = judge(CATALOGUE["objective/bf16-scale"], Changed(lambda job: job.options.update(bf16=False)))
    assert (result.status, result.remedy) == ("unsupported", "apply bf16")


def test_a_sync_whose_steps_are_too_small_to_tell_stale_weights_is_no_pass():
    scenario = CATALOGUE["sync/full"]
    result = judge(replace(scenario, run=scenario.run.but(learning_rate=1e-3)), REFERENCE)
    assert result.status == "error"
    assert "stale weights might pass" in result.message


def weighed(scenario, fractions=None, rewarded=(), **attributes):
    found = Observation({}, [Step({}, {}, None, None, fractions or {})], list(rewarded))
    witness = Witness(LoadedSubject.of(Changed(**attributes)), observations=[found])
    result = weigh(Result(scenario, "pass"), CATALOGUE[scenario], witness)
    return result.status, *result.not_checked


def test_what_needs_several_devices_or_a_server():
    assert weighed("trainium/tensor-parallel", {"weights": 0.55}) == ("pass",)
    assert weighed("trainium/tensor-parallel", {"weights": 1.0}) == ("unsupported", "sharding")
    assert weighed("sharding/zero1", {"weights": 1.0, "optimizer state": 0.34}) == ("pass",)
    assert weighed("sharding/zero1", {"weights": 1.0}) == ("pass", "memory")
    assert weighed("offload/bytes", device="xla:NEURON") == ("unsupported", "memory")
    assert weighed("offload/full", device="xla:CPU") == ("pass", "offloading")
    assert weighed("sync/stop-tokens", rewarded=[[((1,), (EOS,))]]) == ("unsupported", "masks")
    assert weighed("sync/prefix-cache", rewarded=[[((n,) * 129, (EOS,))] for n in (7, 8)]) == ("unsupported", "sync")
    assert weighed("metrics/cispo", conformance={"logged_loss": "other"}) == ("pass", "loss")


def test_reads_that_nothing_counts_and_padding_that_only_the_subject_counts():
    counted = {"padding": 0.1, "padding_by_step": [None, 0.0], "reads_counted": True, "compiles_counted": True}
    assert (list(not_counted(counted, 0)), list(not_counted(counted, 2))) == ([], ["padding"])
    uncounted = {"padding": None, "padding_by_step": [None] * 2, "reads_counted": False, "compiles_counted": False}
    assert list(not_counted(uncounted, 1)) == ["compiles", "reads", "padding"]


def without_kl(job):
    report = job.report
    job.report = lambda model, log, *_: report(model, {name: log[name] for name in log if name != "kl"})


@pytest.mark.parametrize(
    ("scenario", "subject", "remedy"),
    [
        ("offload/full", TrlSubject(), "take the option activation_offloading"),
        ("sync/full", Changed(conformance={"supports": ["grpo"]}), "declare support for 'vllm'"),
        (
            "sync/full",
            TrlSubject(type("Own", (trl.GRPOTrainer,), {"conformance": {"supports": ["grpo"]}})),
            "drive TRL with 'vllm'",
        ),
        ("graphs/one-bucket", REFERENCE, "run on XLA"),
        ("metrics/sequence-ratio", Changed(without_kl), "log kl"),
        ("objective/bnpo", Changed(without_kl, conformance={"micro_batches": "observed"}), "report samples"),
        ("objective/sapo", Changed(conformance={"fixed": {"loss_type": "dapo"}}), "take the option loss_type"),
    ],
)
def test_each_way_of_declining_has_its_remedy(scenario, subject, remedy):
    result = judge(CATALOGUE[scenario], subject)
    assert (result.status, result.remedy) == ("unsupported", remedy), result.message
