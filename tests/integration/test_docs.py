import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from conformance.api.known_failures import SHIPPED, read_known
from conformance.api.results import STAGES
from conformance.launch.processes import run_in_processes
from proofs.pages import PAGES
from proofs.trl_releases import PLAN, surprises
from scenarios import ALL, CATALOGUE, TOPICS

ROOT = Path(__file__).parents[2]
TRL_PAGE = (ROOT / "docs/trl.md").read_text()
PREAMBLE, *REPRODUCTIONS = re.findall(r"```python\n(.*?)```", TRL_PAGE, re.DOTALL)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("index", range(len(REPRODUCTIONS)))
def test_each_reproduction_shows_its_fault_in_trl(index, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert "assert " in REPRODUCTIONS[index]
    exec(PREAMBLE + REPRODUCTIONS[index], {})


def test_each_known_failure_of_trl_has_a_reproduction():
    headings = " ".join(re.findall("^### .*", TRL_PAGE, re.MULTILINE))
    assert set(re.findall("`(.*?)`", headings)) == set(read_known(SHIPPED / "trl-1.20.yaml"))


def test_every_scenario_that_the_docs_name_exists():
    text = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    assert set(re.findall(rf"`((?:{'|'.join(TOPICS)})/[a-z0-9-]+)`", text)) <= set(CATALOGUE)
    assert len(ALL) == len(CATALOGUE)


def test_every_stage_is_explained():
    assert set(STAGES) <= set(re.findall("`([^`]+)`", (ROOT / "docs/judging.md").read_text()))


def test_a_release_is_held_to_its_side_of_a_fix():
    fix = PLAN["fixes"][0]
    (faulty, fixed), scenario = fix["releases"], fix["scenario"]
    passing, failing = ({scenario: {"status": status, "stage": fix["stage"]}} for status in ("pass", "fail"))
    found = [bool(list(surprises(release, results))) for release in (faulty, fixed) for results in (passing, failing)]
    assert found == [True, False, False, True]


@pytest.mark.parametrize("file", PAGES)
def test_a_generated_page_is_current(file):
    assert (ROOT / "docs" / file).read_text() == PAGES[file](), "Run `python -m proofs.pages`."


def test_every_link_has_its_file_and_its_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], (
                page,
                anchor,
            )


def block_of(page, heading, language):
    return re.search(f"## {heading}.*?```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_the_commands_that_fork_the_reference_work(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    script = block_of("reference.md", "Forking it", "sh")
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "my_grpo:GRPOTrainer conforms" in done.stdout, done.stdout + done.stderr
    assert str(tmp_path / "my_grpo") in done.stdout


def run_example(source):
    exec(source, names := {})
    return names["watch"].recompiles


def test_the_example_of_watching_xla_runs():
    (recompiles,) = run_in_processes(run_example, (block_of("trainium.md", "Checking your own", "python"),), [{}])
    assert "f32[4] where it took an input of f32[3]" in recompiles[0]
