"""Generated cases: that their values act, that they fit a subject, and what a failure says."""

import unicodedata
from dataclasses import replace

import pytest
import torch
import trl
from helpers import evidence
from transformers import AutoTokenizer

import reference
from conformance import Unsupported
from conformance.api.declaration import Declaration
from conformance.api.known_failures import with_known
from conformance.api.lookup import scenario_named
from conformance.api.settings import Settings, environment
from conformance.checks.dispatch import judge
from conformance.compare.stages import update_error
from conformance.fixtures.dataset import recorded_prompts
from conformance.fixtures.models import saved_model
from conformance.oracle.run import by_oracle
from conformance.reporting.coverage import coverage_of, items_of
from conformance.reporting.terminal import rerun_command, table_row
from conformance.subjects import load_subject
from conformance.subjects.reference import ReferenceSubject
from conformance.subjects.trl.trainer import TrlSubject
from scenarios.generated.axes import AXES
from scenarios.generated.cases import completed, parsed, without
from scenarios.generated.catalogue import default_scenarios, mixed
from scenarios.generated.runs import run_of

pytestmark = pytest.mark.filterwarnings("ignore")
REFERENCE = ReferenceSubject(reference.GRPOTrainer)
MIX = mixed("explored/0-0", parsed("temperature=2,prompts=history,family=qwen2,group=3,kl=0.2,schedule=linear"))


class Changed:
    def __init__(self, change, **declared):
        self.change, self.conformance = change, REFERENCE.conformance | declared

    def train(self, job):
        self.change(job)
        REFERENCE.train(job)


def too_fast(job):
    job.options["learning_rate"] *= 1.005


def too_fast_for_groups_of_three_when_warm(job):
    if (job.options["num_generations"], job.options["temperature"]) == (3, 2):
        too_fast(job)


@pytest.fixture(autouse=True)
def no_search(monkeypatch):
    monkeypatch.setattr("conformance.compare.diagnosis.Search.proposal", lambda _: None)  # Slow, and tested apart


@pytest.mark.parametrize("family", AXES["family"].values)
def test_auto_tokenizer_loads_the_same_tokenizer_for_every_family(family):
    run = run_of({"family": family, "prompts": "tools"})
    tokenizer = AutoTokenizer.from_pretrained(saved_model(run.model)[0])
    for each in recorded_prompts(run):
        ids = tokenizer.apply_chat_template(each.prompt, add_generation_prompt=True, return_dict=False)
        assert tuple(ids) == each.ids
        assert any(tokenizer.encode(tokenizer.decode(reply)) != list(reply) for reply in each.completions)


@pytest.mark.parametrize(("value", "least"), [("long", 128), ("longest", 1024)])
def test_long_prompts_are_as_long_as_they_say(value, least):
    assert max(len(each.ids) for each in recorded_prompts(run_of({"prompt_length": value}))) > least


# These axes must change no update, or change only what is sampled, rewarded or logged.
NEUTRAL = "sampler checkpoint attention loading dropout parsing evaluation pass_threshold resume reward_kind memory"
NEUTRAL += " rollout_size reward_names warm_up precision devices epochs"
NEUTRAL_VALUES = "tokenizer=pad-is-eos tokenizer=no-pad tokenizer=pads-left replies=padded batches=accumulated"
NEUTRAL_VALUES += " batches=singles order=streamed correction=off"
ACTING = [
    (name, value)
    for name, axis in AXES.items()
    for value in list(axis.values)[1:]
    if name not in NEUTRAL.split() and f"{name}={value}" not in NEUTRAL_VALUES.split()
]


@pytest.mark.evidence
@pytest.mark.parametrize(("name", "value"), ACTING)
def test_a_value_changes_the_update(name, value):
    off_policy = {"batches": "accumulated", "passes": "2"} if name == "loss" else {}  # Or several are DAPO's.
    case = completed({name: value} | off_policy)
    run = run_of(case)
    other = run_of(without(case, [name])).but(learning_rate=run.options["learning_rate"])
    found, control = (by_oracle(each, Declaration(), None) for each in (run, other))
    assert found.start.keys() != control.start.keys() or update_error(found, control) > 0.005


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if index % 40 == 39 else pytest.mark.evidence)
        for index, name in enumerate(default_scenarios())
    ],
)
def test_every_case_fails_on_a_step_half_a_percent_too_long(name, monkeypatch):
    monkeypatch.setattr("conformance.checks.generated.MOST_SHRUNK", 0)
    result = judge(scenario_named(name), Changed(too_fast))
    assert (result.status, result.stage) == ("fail", "update"), result.message


def test_a_failure_is_shrunk_to_the_values_that_matter_and_reruns():
    subject = Changed(too_fast_for_groups_of_three_when_warm)
    result = judge(MIX, subject)
    assert (result.status, result.details["smallest"]) == ("fail", "temperature=2,group=3")
    assert "Only with a temperature of 2 (temperature=2) and groups of 3 (group=3)." in result.cause
    assert "A constant factor of 1.005" in result.cause
    command = rerun_command("mine.py:Mine", result.scenario, smallest=result.details["smallest"])
    assert command == "grpo-check mine.py:Mine --case temperature=2,group=3"
    assert judge(scenario_named("case/temperature=2,group=3"), subject).status == "fail"
    assert table_row(replace(result, scenario="explored/0-1"), [result]).endswith("as explored/0-0")


NO_ADVANTAGE = "group=2,passes=2,epochs=wrapping,seed=3407,reward=unscored,second_reward=partial,advantages=batch"
BY_CHANCE = {
    "no advantage": f"case/family=granite,thinking=text,{NO_ADVANTAGE},kl=0.2",
    "equal completions": "case/thinking=special,group=16,batches=two-steps,correction=sequence_mask",
    "ties at the entropy's quantile": evidence("explored/1-413"),
    "a reward model's flat group": evidence("explored/1-1421"),
}


@pytest.mark.parametrize("name", BY_CHANCE.values(), ids=BY_CHANCE)
def test_what_the_data_has_by_chance_is_no_fault(name):
    result = judge(scenario_named(name), TrlSubject())
    assert result.status == "pass", result.message


@pytest.mark.parametrize(
    "name",
    [
        "case/prompts=tools,prompt_limit=protected,order=shuffled",
        "case/group=7,evaluation=own-group,reward=unscored",
        "case/thinking=text,tokenizer=adds-bos,truncated=masked,batches=two-steps,seed=3407,entropy_quantile=0.53",
        evidence("explored/3-302"),
    ],
    ids=["rows that are cut to one prompt", "an evaluation with no score", "tied entropies", "the sign of zero"],
)
def test_what_the_data_has_by_chance_is_no_fault_of_ours(name):
    result = judge(scenario_named(name), load_subject("eager"))
    assert result.status == "pass", result.message


def test_a_crash_is_shrunk_too():
    result = judge(MIX, Changed(lambda job: 1 / (job.options["num_generations"] - 3)))
    assert (result.status, result.stage, result.details["smallest"]) == ("error", "run", "group=3")
    assert "Only with groups of 3" in table_row(result) and "ZeroDivisionError" in table_row(result)


def test_a_known_failure_is_left_out_and_hides_no_other():
    with environment(Settings(known_cases=[("temperature,group=3", None)]).as_environment()):
        result = judge(MIX, Changed(too_fast_for_groups_of_three_when_warm))
        assert (result.status, list(result.details["left_out"])) == ("pass", ["group=3"])
        assert judge(MIX, Changed(too_fast)).status == "fail"


def test_a_known_metric_hides_no_other():
    def misreporting(name):
        def change(job):
            job.report = lambda model, log, *others, report=job.report, **more: report(
                model, {**log, name: 9}, *others, **more
            )

        return Changed(change)

    with environment(Settings(known_cases=[("kl", "metrics", ["kl"])]).as_environment()):
        for scenario in (MIX, scenario_named("case/kl=0.2,group=3")):
            result = judge(scenario, misreporting("kl"))
            assert (result.status, result.not_checked) == ("pass", {"metrics": "It is known to fail in kl with kl."})
            assert judge(scenario, misreporting("completions/clipped_ratio")).stage == "metrics"
    gaps = next(each.gaps for each in coverage_of(items_of([result])) if each.id == "metrics/logged-values")
    assert result.scenario in [gap.source for gap in gaps]


def test_a_case_that_has_a_listed_fault_is_known():
    result = judge(scenario_named("case/family=gpt2,group=3"), TrlSubject())
    assert with_known(result, TrlSubject().inherited_failures).status == "known"


def test_shrinking_keeps_to_the_fault_that_is_shown():
    def two_faults(job):
        if job.options["num_generations"] == 3:
            job.options["lr_scheduler_type"] = "cosine"  # From step 2
        if job.options["beta"]:
            too_fast(job)

    assert judge(MIX, Changed(two_faults)).details["smallest"] == "kl=0.2"


class Cold(trl.GRPOTrainer):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.generation_config.temperature = self.generation_kwargs["temperature"] = 0.5


class Unfreezes(trl.GRPOTrainer):
    def __init__(self, model, **arguments):
        super().__init__(model.requires_grad_(), **arguments)


class RewardsByName(trl.GRPOTrainer):
    def _calculate_rewards(self, *given):
        columns = dict(zip(self.reward_func_names, super()._calculate_rewards(*given).T, strict=True))
        return torch.stack([columns[name] for name in self.reward_func_names], dim=1)


class WholeWarmUp(trl.GRPOTrainer):
    def create_scheduler(self, *args, **kwargs):
        self.args.warmup_steps = int(self.args.warmup_steps)
        return super().create_scheduler(*args, **kwargs)


class Normalises(trl.GRPOTrainer):
    def _tokenize_prompts(self, prompts):
        return super()._tokenize_prompts([unicodedata.normalize("NFKC", each) for each in prompts])


@pytest.mark.parametrize(
    ("trainer_class", "case", "words"),
    [
        (Cold, "sampler=plain,group=16", "a temperature near"),
        (Unfreezes, "frozen=some", "frozen=some"),
        (RewardsByName, "reward_names=same", "reward_names=same"),
        (WholeWarmUp, "warm_up=fraction", "warm_up=fraction"),
        (Normalises, "prompt_length=long", ""),
    ],
)
def test_a_fault_of_one_value(trainer_class, case, words):
    result = judge(scenario_named(f"case/{case}"), TrlSubject(trainer_class))
    assert result.status == "fail" and words in result.cause, result


def declining(message):
    def decline(job):
        if job.options["beta"]:
            raise Unsupported(message)

    return decline


@pytest.mark.parametrize(
    ("subject", "remedy"),
    [
        (Changed(declining("Not that.")), "train with kl=0.2"),
        (Changed(declining("There is no option beta.")), "take the option beta"),
        (Changed(declining("It is never asked."), fixed={"beta": 0.0}), "take the option beta"),
    ],
    ids=["in its own words", "by name", "declared"],
)
def test_a_case_runs_without_what_the_subject_lacks_and_says_so(subject, remedy):
    result = judge(MIX, subject)
    assert result.status == "pass"
    assert result.details["case"] == "temperature=2,prompts=history,family=qwen2,group=3,schedule=linear"
    gaps = [gap for kind in coverage_of(items_of([result])) for gap in kind.gaps]
    assert [gap.remedy for gap in gaps if gap.source == "kl=0.2"] == [remedy]
    assert not [gap for gap in gaps if gap.source == "group=3"]


@pytest.mark.parametrize("name", ["generated/001", "generated/002", "generated/003"])
def test_an_adapter_meets_no_input_that_it_does_not_list(name):
    def as_released(job):
        assert job.load_tokenizer().pad_token in ("<pad>", "<eos>") and set(job.rows[0]) == {"prompt", "key"}
        assert not (job.eval_rows or job.by_name or job.peft_config or job.default_attention or job.stop_after)
        assert job.options["max_steps"] > 0 and all(type(each) is type(too_fast) for each in job.reward_funcs)

    assert judge(scenario_named(name), Changed(as_released, supports=["grpo"])).status == "pass"


def test_a_subclass_is_given_only_the_arguments_that_it_takes():
    class Narrow(trl.GRPOTrainer):
        def __init__(self, model, reward_funcs, args, train_dataset, processing_class):
            super().__init__(model, reward_funcs, args, train_dataset, processing_class=processing_class)

    result = judge(mixed("explored/0-0", parsed("adapter=new,evaluation=steps")), TrlSubject(Narrow))
    assert (result.status, list(result.details["left_out"])) == ("pass", ["adapter=new", "evaluation=steps"])


def test_a_subclass_that_has_mended_one_of_trls_faults_is_held_to_that():
    class NoDropout(trl.GRPOTrainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            trl.trainer.utils.disable_dropout_in_model(self.model)

    scenario = mixed("explored/0-0", parsed("adapter=lora,dropout=lora"))
    assert list(judge(scenario, TrlSubject()).details["left_out"]) == ["dropout=lora"]
    result = judge(scenario, TrlSubject(NoDropout))
    assert (result.status, result.details["left_out"]) == ("pass", {})


@pytest.mark.parametrize("kind", ["async", pytest.param("object", marks=pytest.mark.evidence)])
def test_a_reward_keeps_its_form_on_several_ranks(kind):
    result = judge(scenario_named(f"case/reward_kind={kind},devices=replicas"), load_subject("reference"), "reference")
    assert result.status == "pass", result.message


@pytest.mark.parametrize(
    "case", ["loss=bnpo", "entropy=bonus", "entropy=adaptive", "family=moe,router_loss=option", "resume=after-1"]
)
def test_trl_is_not_blamed_on_several_ranks_for_what_the_oracle_cannot_follow(case):
    result = judge(scenario_named(f"case/{case},devices=fsdp"), TrlSubject(), "trl")
    assert result.status == "unsupported" and ("each rank" in result.message or "no state" in result.message)
