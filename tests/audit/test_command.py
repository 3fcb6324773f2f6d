"""grpo-audit as a user runs it."""

import json
import subprocess
import sys

import pytest
from helpers import evidence

from conformance.fixtures.models import saved_model
from grpo_cli.audit import main
from scenarios.kinds import Model

SCRIPT = """
import sys
from datasets import Dataset
from peft import LoraConfig
from {module} import {prefix}GRPOConfig as Config, {prefix}GRPOTrainer as Trainer

assert __name__ == "__main__" and sys.argv[2:] == ["--json", "--", "a b"], sys.argv

def reward(completion_ids, **_):
    return [sum(ids) % 7 for ids in completion_ids]

rows = Dataset.from_list([{{"prompt": "w9 " * (n + 1), "answer": n}} for n in range(8)])
options = dict(num_generations=4, per_device_train_batch_size=4, max_completion_length=5, learning_rate=0.01)
options.update(save_strategy="steps", save_steps=1, save_total_limit=1)
config = Config(output_dir="run", use_cpu=True, bf16=False, max_steps=1000, **options)
trainer = Trainer(sys.argv[1], reward, config, rows, peft_config=LoraConfig(target_modules="all-linear"))
{before}
try:
    trainer.train()
finally:
    open("saved", "w")
"""
TOO_LARGE = "[each.register_hook(lambda g: 2 * g) for each in trainer.model.parameters() if each.requires_grad]"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("PJRT_DEVICE")


def run_of(tmp_path, module="trl", before=""):
    prefix = "Neuron" * (module == "neuron_impl")
    (tmp_path / "my train.py").write_text(SCRIPT.format(module=module, prefix=prefix, before=before))
    return ["--run", "my train.py", saved_model(Model())[0], "--json", "--", "a b"]


@pytest.mark.parametrize("module", ["trl", evidence("reference"), evidence("neuron_impl")])
def test_an_unchanged_script_is_recorded_stopped_and_judged(module, tmp_path, capsys):
    assert main(["--steps=2", "--json=a.json", "--html=a.html", *run_of(tmp_path, module)]) == 0
    assert "The run is right in steps 1, 2." in capsys.readouterr().out
    assert not [*tmp_path.glob("saved"), *tmp_path.glob("run/checkpoint*")]
    assert "What is being taught" in (tmp_path / "a.html").read_text()
    assert main(["grpo-trace", "--json=b.json"]) == 0
    first, again = (json.loads((tmp_path / name).read_text()) for name in ("a.json", "b.json"))
    assert first == again and first["outcome"] == "right"


def test_a_wrong_run_exits_1(tmp_path, capsys):
    assert main(["--steps=1", "--no-try-answers", *run_of(tmp_path, before=TOO_LARGE)]) == 1
    assert not json.loads((tmp_path / "grpo-trace/step-1.json").read_text())["answer_trials"]
    assert "It first differs at `gradient`, in step 1." in capsys.readouterr().out


@pytest.mark.evidence
def test_trl_on_two_processes_under_torchrun(tmp_path):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2", "--standalone"]
    command = [
        *launcher,
        "--local-addr=127.0.0.1",
        "-m",
        "--",
        "grpo_cli.audit",
        "trace",
        "--steps=2",
        *run_of(tmp_path),
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "on 2 data-parallel processes" in done.stdout and done.stdout.count("The run is right") == 1


@pytest.mark.quick
@pytest.mark.parametrize(
    ("source", "arguments", "words"),
    [
        ("raise SystemExit(3)", ["--run", "s.py"], "ended with status 3"),
        ("pass", ["--run", "s.py"], "no step was recorded"),
        ("pass", ["--run", "other.py"], "There is no script other.py"),
        ("pass", [".", "--run", "s.py"], "Give --run a new folder"),
        ("pass", ["--json=s.py", "--run", "s.py"], "must be different files"),
        ("pass", [".", "--base=./gone"], "There is no folder ./gone, for --base"),
        ("pass", ["s.py"], "To record a script, use --run"),
        ("pass", [".", "--json=trace.json"], "among the files of the trace"),
    ],
)
def test_what_cannot_be_judged_exits_2(source, arguments, words, tmp_path, capsys):
    (tmp_path / "s.py").write_text(source)
    assert main(arguments) == 2
    assert words in capsys.readouterr().err
    assert (tmp_path / "s.py").read_text() == source
