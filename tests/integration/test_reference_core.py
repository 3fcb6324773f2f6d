"""The reference's core stands alone: as a copy that trains, and as a subject."""

import shutil
import subprocess
import sys
from dataclasses import fields
from importlib import import_module

import pytest

from conformance.api.importing import import_file
from conformance.checks.dispatch import judge
from conformance.fixtures.models import saved_model
from conformance.subjects.functions import FunctionsSubject
from conformance.subjects.reference import ReferenceSubject
from grpo_runtime.options import GRPOOptions, RLOOOptions
from proofs.forks import FAULTS, Edit, import_fork, write_fork
from reference import Config, GRPOConfig, RLOOConfig, Trainer
from reference.objective import grpo_loss
from reference.rollout import from_rollout_func
from scenarios import CATALOGUE
from scenarios.kinds import Model

TANH = """@loss_type("tanh", by_rollout_token)
def squashed(batch, config):
    return -(importance_ratio(batch, config) - 1).tanh() * batch.advantages_B1"""
WRONG_CLIP_RATIO = 'log_objective(batch, loss, self.args); batch.log("clip_ratio/low_mean", batch.mask_BT)'
TRAIN_A_COPY = """
import sys
sys.modules.update(dict.fromkeys(["grpo_runtime", "reference", "conformance", "trl", "datasets"]))  # Not installed

from my_grpo import Config, Trainer

def brevity(completion_ids, **_):
    return [-len(tokens) for tokens in completion_ids]

config = Config(max_steps=25, learning_rate=0.01, max_completion_length=8, use_cpu=True)
trainer = Trainer(sys.argv[1], brevity, config, [{"prompt": "a b"}])
trainer.train()
rewards = [log["reward"] for log in trainer.state.log_history]
assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 2, rewards
try:
    from my_grpo import GRPOTrainer
except ImportError as error:
    print(error)
"""


def test_a_copy_learns_without_the_rest_of_the_project_and_says_what_its_extras_need(tmp_path):
    write_fork(tmp_path / "my_grpo")
    command = [sys.executable, "-c", TRAIN_A_COPY, saved_model(Model())[0]]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "grpo_runtime" in done.stdout


@pytest.mark.parametrize(
    ("scenario", "status"),
    [
        *((name, "pass") for name in ("objective/lora-kl", "objective/rloo", "masks/tool-tokens", "sampling/top-k")),
        *((name, "unsupported") for name in ("resume/lora", "sync/full", "offload/full", "sharding/fsdp-lora")),
    ],
)
def test_the_core_is_a_subject(scenario, status):
    result = judge(CATALOGUE[scenario], ReferenceSubject(Trainer))
    assert result.status == status, result.message


@pytest.mark.parametrize(
    ("scenario", "edit", "stage"),
    [
        ("objective/one-step", FAULTS["Logits not shifted"].edit, "log-probs"),
        ("rewards/unscored", Edit("trainer.py", "math.nan if r is None", "0 if r is None"), "rewards"),
    ],
)
def test_a_fault_in_a_copy_of_the_core_alone_is_caught(scenario, edit, stage, tmp_path):
    fork = import_fork(tmp_path, edit)
    shutil.rmtree(tmp_path / fork.__name__ / "extras")
    result = judge(CATALOGUE[scenario], ReferenceSubject(fork.Trainer))
    assert (result.status, result.stage) == ("fail", stage)


def test_a_fork_that_declares_its_objective_still_has_its_clip_ratio_checked(tmp_path):
    fork = import_fork(tmp_path, Edit("trainer.py", "log_objective(batch, loss, self.args)", WRONG_CLIP_RATIO))
    fork.Trainer.conformance = {"objective": fork.objective.grpo_loss}
    assert judge(CATALOGUE["objective/clip"], ReferenceSubject(fork.Trainer)).status == "pass"
    result = judge(CATALOGUE["metrics/micro-batches"], ReferenceSubject(fork.Trainer))
    assert (result.status, result.stage) == ("fail", "metrics")


@pytest.mark.parametrize("scenario", ["metrics/logged-values", "metrics/micro-batches"])
def test_a_right_fork_that_declares_its_objective_passes(scenario, tmp_path):
    fork = import_fork(tmp_path, Edit("losses.py", '@loss_type("cispo"', f'{TANH}\n\n\n@loss_type("cispo"'))
    fork.Trainer.conformance = {"objective": fork.objective.grpo_loss, "options": {"loss_type": "tanh"}}
    result = judge(CATALOGUE[scenario], ReferenceSubject(fork.Trainer))
    assert result.status == "pass" and "metrics" not in result.not_checked, result.message


def test_a_copy_without_extras_is_checked_under_any_name_for_it(tmp_path):
    write_fork(tmp_path / "reference")
    shutil.rmtree(tmp_path / "reference/extras")
    script = """
from reference import *
import pytest
from conformance.subjects import load_subject

assert load_subject("reference").trainer_class is Trainer
for name, hint in [("reference:GRPOTrainer", "has Trainer"), ("reference/trainer.py:Trainer", "reference.trainer:")]:
    with pytest.raises(Exception, match=hint):
        load_subject(name)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_metrics_that_a_declared_objective_does_not_log_are_named_as_not_compared():
    class Wrapped(Trainer):
        conformance = {"objective": lambda batch, options: grpo_loss(batch, options)}

    result = judge(CATALOGUE["metrics/micro-batches"], ReferenceSubject(Wrapped))
    assert result.status == "pass"
    assert "clip_ratio/low_mean" in result.not_checked["metrics"].partition("Not compared:")[2]


def test_a_fork_may_take_a_released_path_for_a_module_of_its_own(tmp_path):
    write_fork(tmp_path / "with_rewards")
    (tmp_path / "with_rewards/rewards.py").write_text("def brevity(): ...")
    import_file("with_rewards", tmp_path / "with_rewards/__init__.py")
    assert import_module("with_rewards.rewards").brevity


@pytest.mark.parametrize(
    "options", [{"reward_weights": [1, 2]}, {"loss_type": "dappo"}, {"temperature": 0}, {"beta": -1}]
)
def test_the_core_names_a_bad_option_before_it_loads_the_model(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Trainer("no/such-model", len, Config(**options), [])


def test_a_field_of_a_rollout_func_that_is_no_list_holds_for_every_row():
    result = {"prompt_ids": [[1]] * 2, "completion_ids": [[2]] * 2, "task": "sums", "turns": [3, 4]}
    rows = [each.row for each in from_rollout_func(result, [{}, {}])]
    assert rows == [{"task": "sums", "turns": 3}, {"task": "sums", "turns": 4}]


def test_a_declared_function_may_read_an_option_that_only_the_full_trainer_has():
    class Functions:
        def advantages(self, groups, options):
            return (groups.rewards_PG - groups.rewards_PG.mean(1, keepdim=True)) * (not options.use_vllm)

    assert judge(CATALOGUE["rewards/scale-none"], FunctionsSubject(Functions())).status == "pass"


@pytest.mark.parametrize(("config", "options"), [(GRPOConfig, GRPOOptions), (RLOOConfig, RLOOOptions)])
def test_the_full_config_has_every_option_that_the_runtime_reads(config, options):
    assert {field.name for field in fields(options)} <= {field.name for field in fields(config)}
