"""From `--new-adapter` to a verdict on a plain script, as a user gets there."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.api.proposals import proposed_entries
from conformance.api.results import Result
from grpo_cli.check import main

# All that the user writes
CALL = """\
        import plain_script

        args = plain_script.Args(
            n_iters=options["max_steps"] // options["num_iterations"],
            questions_per_iter=options["per_device_train_batch_size"] // options["num_generations"],
            rollouts=options["num_generations"],
            max_new=options["max_completion_length"],
            temp=options["temperature"],
            lr=options["learning_rate"],
            ppo_epochs=options["num_iterations"],
        )
        plain_script.train(script.model, script.tokenizer, script.rows, script.reward, args, script.report)
"""
SOME = "one-step or objective/clip or lora-kl or tiny-spread or masks/bos or every-stop-token or sampling/temperature"


def check(subject, *arguments):
    command = [Path(sys.executable).with_name("grpo-check"), subject, "-n", "1", "--json", "report.json", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    return process, [Result(**each) for each in json.loads(Path("report.json").read_text())["results"]]


def passed(results):
    return {result.scenario for result in results if result.status == "pass"}


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_skeleton_passes_by_the_command_that_is_printed(capsys):
    assert main(["--new-adapter", "my adapter.py"]) == 0
    program, subject = shlex.split(capsys.readouterr().out.splitlines()[-1])
    process, results = check(subject, "-k", "not generated or generated/03")
    assert (program, process.returncode) == ("grpo-check", 0), process.stdout + process.stderr
    assert {"objective/grpo", "rewards/text", "logprobs/temperature", "sampling/temperature"} <= passed(results)


@pytest.mark.parametrize(("name", "message"), [("mine.py", "exists"), ("mine", "end in .py"), ("no/a.py", "cannot be")])
def test_no_file_is_overwritten_or_misnamed(name, message, capsys):
    Path("mine.py").write_text("mine")
    assert main(["--new-adapter", name]) == 2
    assert message in capsys.readouterr().err
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("mine.py", "mine")]


@pytest.mark.evidence
def test_one_run_tells_a_plain_script_all_that_it_must_declare():
    script, adapter = Path(shutil.copy(Path(__file__).parents[1] / "plain_script.py", ".")), Path("mine.py")
    main(["--new-adapter", "mine.py"])
    source = adapter.read_text().replace('"temperature",\n', '"temperature", "num_iterations",\n', 1)
    adapter.write_text(re.sub(r"        plain_grpo\(.*", lambda _: CALL, source, flags=re.DOTALL))

    first, results = check("mine.py:Adapter", "-k", SOME)
    entries = proposed_entries(results)
    assert first.returncode == 1, first.stdout + first.stderr
    assert entries == {
        "fixed": {"adam_beta2": 0.95, "beta": 0.04, "loss_type": "dapo", "weight_decay": 0.1}
        | {"max_grad_norm": 1.0, "optim": "adamw_torch"},
        **{"kl_estimator": "k2", "std_correction": 0, "std_epsilon": 1e-8},
    }, first.stdout
    assert " ".join(first.stdout.split()).count(repr(entries)) == 1

    adapter.write_text(f"{adapter.read_text()}\nAdapter.conformance |= {entries!r}\n")
    second, results = check("mine.py:Adapter", "-k", SOME)
    assert second.returncode == 0, second.stdout + second.stderr
    assert {"objective/one-step", "objective/clip", "objective/lora-kl", "sampling/temperature"} <= passed(results)

    script.write_text(script.read_text().replace("loss.backward()", "(1.005 * loss).backward()"))
    faulty, (result,) = check("mine.py:Adapter", "-k", "objective/one-step")
    assert (faulty.returncode, result.stage) == (1, "update")
    assert "factor of 1.005" in result.cause
