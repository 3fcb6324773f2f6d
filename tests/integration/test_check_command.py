import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from conformance.api.known_failures import Known, read_known, with_known
from conformance.api.results import CannotRun, Result
from conformance.oracle import load as oracle
from conformance.reporting.report import Report
from proofs.forks import FAULTS, edit, write_fork
from scenarios import CATALOGUE
from scenarios.generated.catalogue import default_scenarios

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def check(tmp_path):
    def run(*arguments, timeout=None, **environment):
        inherited = {name: value for name, value in os.environ.items() if name not in ("PJRT_DEVICE", "USE_TORCH_XLA")}
        command = [Path(sys.executable).with_name("grpo-check"), *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=inherited | environment, capture_output=True, text=True, timeout=timeout
        )

    return run


def test_list(check):
    assert [line.split()[0] for line in check("--list").stdout.splitlines()] == [*CATALOGUE, *default_scenarios()]
    assert len(check("--list", "-k", "objective/kl and not kl-").stdout.splitlines()) == 1


def test_a_fork_is_checked_against_the_installed_oracle(check, tmp_path):
    write_fork(tmp_path / "reference", FAULTS["One completion too few in the mean"].edit)
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag\n")
    process = check(
        "reference", "-k", "objective/dapo or objective/grpo", "-n", "2", "--json", "r/a.json", "--junit", "a.xml"
    )
    assert process.returncode == 1, process.stderr
    assert "reference does not conform: 1 pass, 1 fail" in process.stdout

    report = json.loads((tmp_path / "r/a.json").read_text())
    assert (report["schema"], report["subject"], report["device"]) == (1, "reference", "cpu")
    assert report["paths"] == {"subject": str(tmp_path / "reference/extras/trainer.py"), "oracle": str(oracle.FOLDER)}
    passed, failed = report["results"]
    assert passed["error"] < passed["bound"]
    assert (failed["scenario"], failed["stage"]) == ("objective/grpo", "gradient")
    assert failed["error"] == pytest.approx(1 / 7, rel=1e-3)
    assert ElementTree.parse(tmp_path / "a.xml").find(".//testcase[@name='grpo']/failure").get("type") == "gradient"


def test_a_subclass_of_trl_needs_no_adapter(check, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import dataclasses, trl\n"
        "@dataclasses.dataclass\n"
        "class MyConfig(trl.GRPOConfig):\n"
        "    scale: float = 1.0\n"
        "class Mine(trl.GRPOTrainer):\n"
        "    def compute_loss(self, model, inputs, **_):\n"
        "        steps = self.args.gradient_accumulation_steps\n"
        "        return self._compute_loss(model, inputs, scale=self.args.scale / steps)\n"
        "    def _compute_loss(self, model, inputs, scale):\n"
        "        return scale * super()._compute_loss(model, inputs)\n"
    )
    (tmp_path / "known.yaml").write_text("invariance/micro-batches-dapo: divides twice\n")
    process = check("mine:Mine", "-n", "1", "-k", "objective/dapo or batches-dapo", "--known", "known.yaml")
    assert process.returncode == 0, process.stdout + process.stderr
    assert "1 pass, 1 known" in process.stdout


def test_the_example_adapter_conforms(check):
    process = check(f"{EXAMPLES}/adapter.py:BareLoop", "-n", "1", "-k", "dapo or temperature or masks or tiny-spread")
    assert process.returncode == 0, process.stdout + process.stderr
    for scenario in ("objective/dapo", "rewards/tiny-spread", "logprobs/temperature", "masks/every-stop-token"):
        assert re.search(f"{scenario} +pass", process.stdout)


RECORDED_ONLY = """
import reference
from conformance import Unsupported
from conformance.subjects.reference import ReferenceSubject

class Mine:
    def train(self, job):
        if not job.sampler:
            raise Unsupported("It does not sample.")
        ReferenceSubject(reference.GRPOTrainer).train(job)
"""


def test_a_required_topic_that_the_subject_declines_fails_the_check(check, tmp_path):
    (tmp_path / "mine.py").write_text(RECORDED_ONLY)
    chosen = ("-n", "0", "-k", "objective/dapo or fresh-weights", "--junit", "a.xml")
    process = check(*chosen, "--require", "objective/gradient-scale", "sampling", "mine.py:Mine")
    assert process.returncode == 1, process.stdout + process.stderr
    assert "was not checked for all that is required (sampling): 2 unsupported, 1 pass" in process.stdout
    assert "not checked (stale sampler weights" in process.stdout
    cases = ElementTree.parse(tmp_path / "a.xml").findall(".//testcase[@classname='require']")
    assert [len(case) for case in cases] == [0, 1]


def test_a_worker_that_dies_is_not_a_pass(check, tmp_path):
    """It leaves a fork behind, as a data loader would."""
    train = "    def train(self, job):\n        os.fork() or time.sleep(600)\n        os._exit(0)\n"
    (tmp_path / "dies.py").write_text(f"import os, time\nclass Dies:\n{train}")
    process = check("dies.py:Dies", "-k", "objective/dapo", "-n", "2", "--json", "\udcff.json", timeout=300)
    assert process.returncode == 2
    assert "The process ended" in (tmp_path / "\udcff.json").read_text()
    assert "could not be fully checked" in process.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["refrence"], "There is no subject 'refrence'"),
        (["reference", "-k", "items"], "No scenario matches"),
        (["reference", "-k", "a and"], "grpo-check: Wrong expression"),
        (["reference", "--vllm", "me:secret@"], "--vllm must be an address"),
        (["reference", "--vllm", "http://me:secret@127.0.0.1"], "VLLM_API_KEY"),
        (["compile", "--compiler", "nope"], "compiler='nope' is not known"),
        (["missing.py:X"], "There is no file missing.py"),
        (["json:JSONDecoder"], "An adapter is built with no arguments"),
        (["nowhere:X"], "No module named 'nowhere'"),
        (["reference", "--json", "."], "cannot be written"),
        (["reference", "--json", "a", "--junit", "a"], "different files"),
        (["reference", "--baseline", "missing.json"], "could not be read"),
        (["reference", "--timeout", "-1"], "not a number of seconds"),
        (["reference", "--known", "missing.yaml"], "could not be read"),
    ],
)
def test_a_check_that_cannot_run_says_why(check, arguments, message):
    process = check(*arguments)
    assert process.returncode == 2
    assert message in process.stderr
    assert "Traceback" not in process.stderr
    assert "secret" not in process.stderr


def test_a_broken_torch_xla_is_said(check, tmp_path):
    (tmp_path / "torch_xla.py").write_text("raise ImportError('undefined symbol')")
    process = check("xla", PYTHONPATH=str(tmp_path))
    assert process.returncode == 2
    assert "needs torch-xla" in process.stderr
    assert "undefined symbol" in process.stderr


@pytest.mark.parametrize(
    ("core", "other", "status"),
    [
        ("pass", "known", 0),
        ("pass", "unsupported", 0),
        ("error", "fail", 1),
        ("pass", "error", 2),
        ("unsupported", "pass", 2),
    ],
)
def test_exit_status(core, other, status):
    results = [Result("objective/dapo", core), Result("objective/kl", other)]
    assert Report("s", "cpu", {}, results=results).verdict()[0] == status


@pytest.mark.parametrize(
    ("listed", "status", "stage", "expected"),
    [
        (None, "pass", "update", "fail"),
        (None, "fail", "loss", "known"),
        (None, "error", "run", "error"),
        (None, "error", None, "error"),
        ("loss", "fail", "loss", "known"),
        ("loss", "fail", "masks", "fail"),
        ("loss", "error", "run", "error"),
        ("run", "error", "run", "known"),
    ],
)
def test_only_the_failure_that_is_listed_is_known(listed, status, stage, expected):
    assert with_known(Result("objective/kl", status, stage), {"objective/kl": Known("why", listed)}).status == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("- objective/kl", "must map"),
        ("objective/kll: x", "Did you mean objective/kl"),
        ("objective/kl:", "no reason"),
        ("objective/kl: {reason: a, stage: los}", "The stages are"),
        ("objective/kl: {why: a}", "has why"),
    ],
)
def test_a_bad_file_of_known_failures(text, message, tmp_path):
    (tmp_path / "known.yaml").write_text(text)
    with pytest.raises(CannotRun, match=message):
        read_known(tmp_path / "known.yaml")


def test_a_subjects_message_stays_text_in_junit():
    report = Report("s", "cpu", {}, results=[Result("objective/kl", "fail", message='</failure>&"\x1b[2J')])
    assert ElementTree.fromstring(report.junit()).find(".//failure").get("message") == '</failure>&"\\x1b[2J'


UNRULY = """
import ctypes, os, subprocess, time
import reference
from conformance.subjects.reference import ReferenceSubject

class Unruly:
    def train(self, job):
        loss_type = job.options["loss_type"]
        if loss_type == "dapo":
            open("child", "w").write(str(subprocess.Popen(["sleep", "600"]).pid))
            time.sleep(600)  # hangs
        if loss_type == "grpo":
            ctypes.string_at(0)  # dies
        if loss_type == "sapo":
            raise KeyError("<b>raised</b>")
        ReferenceSubject(reference.GRPOTrainer).train(job)
"""


def test_a_hang_a_death_and_a_crash_leave_the_other_scenarios_to_run(check, tmp_path):
    (tmp_path / "unruly.py").write_text(UNRULY)
    chosen = " or ".join(f"objective/{name}" for name in ("dapo", "grpo", "bnpo", "sapo", "luspo"))
    process = check("unruly.py:Unruly", "-k", chosen, "--timeout", "8", "--json", "a.json", "--html", "a.html")
    assert process.returncode == 1, process.stdout + process.stderr
    hung, died, first, raised, last = json.loads((tmp_path / "a.json").read_text())["results"]
    assert [each["status"] for each in (hung, died, first, raised, last)] == ["error", "error", "pass", "error", "pass"]
    endings = [each["details"]["ended_by"] for each in (hung, died, raised)]
    assert endings == ["the time limit", "the end of its process", "KeyError"]
    assert "Unruly on cpu" in process.stdout
    assert "time limit of 8 s" in hung["message"]
    assert 'unruly.py", line 11' in hung["details"]["traceback"]
    assert "Segmentation fault" in died["message"]
    assert 'unruly.py", line 13' in process.stdout
    assert 'raise KeyError("<b>raised</b>")' in process.stdout
    assert "&lt;b&gt;raised" in (tmp_path / "a.html").read_text()
    child = int((tmp_path / "child").read_text())
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


def test_a_subject_that_always_dies_is_given_up(check, tmp_path):
    (tmp_path / "dies.py").write_text("import os\nos._exit(3)\n")
    process = check("dies.py:Dies", "-n", "1", "-k", "objective")
    assert process.returncode == 2
    assert process.stdout.count("The process ended") == 3
    assert "The check stopped before this ran." in process.stdout


def test_a_known_failure_that_changes_size_falls_short_of_the_baseline(check, tmp_path):
    write_fork(tmp_path / "reference", FAULTS["One completion too few in the mean"].edit)
    (tmp_path / "known.yaml").write_text("objective/grpo: one too few\n")
    shared = ("reference", "-n", "1", "--known", "known.yaml")
    assert check(*shared, "-k", "objective/grpo", "--json", "a.json").returncode == 0
    edit(tmp_path / "reference/losses.py", "- 1 if", "- 2.0 if")
    process = check(*shared, "-k", "objective/grpo or objective/dapo", "--baseline", "a.json")
    assert process.returncode == 1
    assert "the error went from 0.143 to 0.333 (at gradient)" in process.stdout
    assert "new, and pass" in process.stdout


@pytest.mark.parametrize("stage", ["sync", "refusal", "recovery", "saved", "memory", "gathers", "rules"])
def test_a_failure_can_be_known_at_the_stages_beyond_parity(stage, tmp_path):
    (tmp_path / "known.yaml").write_text(f"objective/kl: {{reason: a, stage: {stage}}}")
    assert with_known(Result("objective/kl", "fail", stage), read_known(tmp_path / "known.yaml")).status == "known"


@pytest.mark.evidence
def test_the_rerun_command_keeps_the_compiler(check):
    # torch knows this compiler, and it is not installed.
    process = check("compile", "--compiler", "tvm", "-k", "objective/dapo", "-n", "0")
    assert "Rerun: grpo-check compile -k objective/dapo --compiler=tvm" in process.stdout


def test_a_pass_is_no_known_failure_whichever_stage_came_nearest_its_bound():
    assert not Known("why", "loss").covers(Result("objective/kl", "pass", "loss"))
