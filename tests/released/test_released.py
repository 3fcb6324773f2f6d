"""What was written against a release, or stored with it, goes on working. cf895fe/ was made by that commit."""

import inspect
import json
import shutil
import subprocess
import sys
from pathlib import Path
from pkgutil import resolve_name

import pytest
import runs
from pytest import approx

from conformance.models import saved_model
from grpo_cli import train
from scenarios import CATALOGUE
from scenarios.kinds import Model

STORED = Path(__file__).with_name("cf895fe")
# Each line has a name, and its arguments in order. A star marks those that are keywords only.
NAMES = {name: arguments for name, *arguments in map(str.split, (STORED / "names.txt").read_text().splitlines())}


def check(*arguments, cwd):
    command = [sys.executable, "-m", "grpo_cli.check", *map(str, arguments), "-n0", "--json=new.json"]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode in (0, 1), done.stdout + done.stderr
    return json.loads((cwd / "new.json").read_text())


def statuses(report):
    return {result["scenario"]: result["status"] for result in report["results"]}


@pytest.mark.parametrize("name", NAMES)
def test_a_name_keeps_its_import_path_and_its_arguments(name):
    found, arguments = resolve_name(name), NAMES[name]
    if arguments:
        positional = [each for each in arguments if each[0] != "*"]
        bound = inspect.signature(found).bind(*positional, **{each[1:]: each for each in arguments if each[0] == "*"})
        assert list(bound.arguments)[: len(positional)] == positional


def test_every_scenario_keeps_its_id():
    assert set((STORED / "scenarios.txt").read_text().split()) <= set(CATALOGUE)


@pytest.mark.parametrize("resumed", [False, True], ids=["from the seed", "from the checkpoint"])
@pytest.mark.parametrize("name", runs.TRAINERS)
def test_a_run_draws_the_same_tokens_and_ends_on_the_same_weights(name, resumed, tmp_path):
    stored = json.loads((STORED / name / "outcome.json").read_text())
    trainer, rollouts = runs.build(name, tmp_path)
    trainer.train(resume_from_checkpoint=str(STORED / name / f"checkpoint-{runs.SAVED_STEP}") if resumed else None)
    found = runs.outcome(trainer, rollouts)
    assert found["rollouts"] == stored["rollouts"][resumed:]
    for entry, before in zip(found["log"], stored["log"], strict=True):
        assert entry.pop("padding_ratio", 0) <= before.pop("padding_ratio", 0) + 1e-9  # It is a cost, and may fall.
    assert found["log"] == [approx(entry, rel=1e-3, abs=1e-5) for entry in stored["log"]]
    assert found["weights"] == approx(stored["weights"], abs=1e-5)


@pytest.mark.parametrize("impl", ["reference", "neuron"])
def test_a_config_file_means_what_it_did(impl, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data.jsonl").write_text("".join(f'{{"question": "w1{n} w20", "answer": "w9"}}\n' for n in range(4)))
    trainers = []
    monkeypatch.setattr(train, "train_and_save", lambda trainer, **_: trainers.append(trainer))
    flags = ["--impl", impl, "--model", saved_model(Model())[0], *["--backend=eager"] * (impl == "neuron")]
    train.main(["--config", str(STORED / "run.yaml"), *flags])
    expected = {
        **{"reward_weights": [1, 0.2], "output_dir": "2024", "use_cpu": True, "max_steps": 2, "learning_rate": 0.01},
        **{"lr_scheduler_kwargs": {"min_lr": 1e-7}, "scale_rewards": "none", "min_p": None, "save_strategy": "no"},
        **{"protected_tokens": [1], "lr_scheduler_type": "cosine_with_min_lr"},
    }
    assert {name: getattr(trainers[0].args, name) for name in expected} == expected
    assert trainers[0].model.peft_config["default"].target_modules == {"q_proj", "v_proj"}


def test_a_report_serves_as_a_baseline_and_its_known_failures_hold(tmp_path):
    stored = json.loads((STORED / "report.json").read_text())
    files = [f"--known={STORED / 'known-failures.yaml'}", f"--baseline={STORED / 'report.json'}"]
    report = check("trl", "-k", " or ".join(statuses(stored)), *files, cwd=tmp_path)
    assert statuses(report) == statuses(stored)
    changes = [(each["text"], each["fails"]) for each in report["changes"] if each["scenario"] != "versions"]
    assert changes == [("decay_by_name: none -> True", False)]  # Which the suite has since learnt of TRL
    assert set(stored) <= set(report)
    for old, new in zip(stored["results"], report["results"], strict=True):
        assert set(old) <= set(new) and set(old["details"]) <= set(new["details"])


def test_a_fork_of_its_reference_is_still_checked(tmp_path):
    shutil.unpack_archive(STORED / "reference.zip", tmp_path)
    fork = (tmp_path / "reference").rename(tmp_path / "my_grpo")
    with (fork / "trainer.py").open("a") as file:
        file.write('GRPOTrainer.conformance = {"objective": grpo_loss}\n')
    source = (fork / "advantages.py").read_text()
    (fork / "advantages.py").write_text(source.replace("divisor(rewards_PG.flatten(), config)", "1"))
    right = ["objective/lora-kl", "masks/tool-tokens-in-masks", "metrics/rloo", "resume/lora", "sync/modules-to-save"]
    report = check("my_grpo:GRPOTrainer", "-k", " or ".join([*right, "rewards/scale-batch"]), cwd=tmp_path)
    assert statuses(report) == dict.fromkeys(right, "pass") | {"rewards/scale-batch": "fail"}


def test_a_subclass_reads_the_loop_as_it_did_and_is_told_of_an_override_that_is_not_called(tmp_path):
    trainer, _ = runs.build("reference", tmp_path)
    trainer.entropy_coef = 0.5
    trainer.step()
    assert (trainer.rollouts_taken, trainer.rollout, trainer.loop.entropy_coef > 0.4) == (1, trainer.loop.rollout, True)
    with pytest.warns(UserWarning, match="does not call Mine.learn_from"):
        type("Mine", (type(trainer),), {"learn_from": print})
    with pytest.warns(UserWarning, match="Mine.generate .* override sample"):
        type("Mine", (type(trainer),), {"generate": lambda self, rows: None})
