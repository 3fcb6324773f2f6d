"""The manual's examples run, and what it names exists."""

import doctest
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml
from auditing import assert_right, audit_of
from helpers import ROWS, varied

from conformance.api.known_failures import SHIPPED, read_known
from conformance.api.results import STAGES
from conformance.fixtures.models import saved_model
from conformance.launch.processes import run_in_processes
from conformance.reporting.coverage import coverage_of, items_of
from conformance.subjects.peers.base import TESTED
from proofs import scoreboard, trl_releases
from proofs.pages import PAGES, TABLES
from scenarios import ALL, CATALOGUE, TOPICS
from scenarios.kinds import Model

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
TEXTS = {path: path.read_text() for path in [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]}
MANUAL = "\n".join(TEXTS.values())
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = PROJECT["tool"]["importlinter"]["root_packages"]


def blocks_of(page, language):
    return re.findall(f"```{language}\n(.*?)```", TEXTS[DOCS / page], re.DOTALL)


# The examples

PREAMBLE, *REPRODUCTIONS = blocks_of("guide/trl.md", "python")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("index", range(len(REPRODUCTIONS)))
def test_each_reproduction_shows_its_fault_in_trl(index, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert "assert " in REPRODUCTIONS[index]
    exec(PREAMBLE + REPRODUCTIONS[index], {})


def test_each_known_failure_of_trl_has_a_reproduction():
    headings = " ".join(re.findall("^## .*", TEXTS[DOCS / "guide/trl.md"], re.MULTILINE))
    assert set(re.findall("`(.*?)`", headings)) == set(read_known(SHIPPED / "trl-1.20.yaml"))


@pytest.mark.parametrize("page", ["concepts/one-step.md", "guide/data.md"])
def test_a_worked_example_gives_the_numbers_that_it_shows(page):
    example = doctest.DocTestParser().get_doctest("\n".join(blocks_of(page, "pycon")), {}, page, page, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


@pytest.mark.parametrize("page", ["guide/fork.md", "guide/train.md"])
def test_the_first_example_of_a_trainer_trains(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = saved_model(Model())[0]
    source = blocks_of(page, "python")[0].replace("HuggingFaceTB/SmolLM2-135M-Instruct", folder)
    exec(source, names := {"model": folder, "reward": varied, "rows": ROWS})
    assert names["trainer"].state.global_step == 2


def test_the_example_of_writing_a_trace_audits_as_right(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (source,) = blocks_of("concepts/traces.md", "python")
    exec(source.replace("HuggingFaceTB/SmolLM2-135M-Instruct", saved_model(Model())[0]), {})
    assert_right(audit_of(tmp_path / "trace"), "prompts", "rewards")


@pytest.mark.evidence
def test_the_commands_that_fork_the_reference_work(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    (script,) = blocks_of("guide/fork.md", "sh")
    done = subprocess.run(["sh", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert "my_grpo:GRPOTrainer conforms" in done.stdout, done.stdout + done.stderr
    assert str(tmp_path / "my_grpo") in done.stdout


def run_example(source):
    exec(source, names := {})
    return names["watch"].recompiles


def test_the_example_of_watching_xla_runs():
    (recompiles,) = run_in_processes(run_example, tuple(blocks_of("guide/trainium.md", "python")), [{}])
    assert "f32[4] where it took an input of f32[3]" in recompiles[0]


def test_the_example_of_a_fault_is_one_that_is_planted():
    ((name, fault),) = yaml.safe_load(*blocks_of("guide/develop.md", "yaml")).items()
    assert yaml.safe_load((ROOT / "proofs/faults.yaml").read_text())[name] == fault


# What the pages name


def test_every_link_has_its_file_and_its_heading():
    for page, text in TEXTS.items():
        for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if target.suffix == ".py" and anchor:
                assert target.read_text().splitlines()[int(anchor[1:]) - 1].startswith("def "), (page.name, anchor)
                continue
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in anchors, (page.name, anchor)


def test_the_readme_links_to_every_page():
    linked = {ROOT / file for file in re.findall(r"\]\((docs/[^#)]*)", TEXTS[ROOT / "README.md"])}
    assert linked == set(DOCS.rglob("*.md"))


def test_every_path_that_is_named_exists():
    folders = "|".join([*PACKAGES, "benchmarks", "docs", "examples", "proofs", "reproductions", "tests", r"\.ci"])
    paths = set(re.findall(rf"(?<![\w/.-])(?:{folders})/[\w/.-]*(?<!\.)", MANUAL))
    for folder in [*PACKAGES, "benchmarks", "examples", "proofs"]:
        for source in [*(ROOT / folder).rglob("*.py"), *(ROOT / folder).rglob("*.yaml")]:
            paths |= set(re.findall(r"(?<![\w/.-])docs/[\w/.-]*\w", source.read_text()))
    assert paths and not [path for path in paths if not (ROOT / path).exists()]


def test_every_dotted_name_can_be_imported():
    names = set(re.findall(rf"(?:`|-m )((?:{'|'.join(PACKAGES)}|proofs)(?:\.\w+)+)", MANUAL))
    assert names
    for name in names:
        resolve_name(name)


def test_every_nox_session_that_is_named_exists():
    defined = re.findall(r'@nox\.session(?:\(name="(.*?)")?.*\n(?:@.*\n)*def (\w+)', (ROOT / "noxfile.py").read_text())
    assert set(re.findall(r'nox -s "?([\w-]+)', MANUAL)) <= {name or function for name, function in defined}


def test_ci_runs_the_commands_of_the_readme():
    sessions = set(re.findall(r"^nox -s ([\w-]+)", TEXTS[ROOT / "README.md"], re.MULTILINE))
    jobs = re.findall(r"^ *job ([\w-]+)(?: -- .*)?$", (ROOT / ".ci/run").read_text(), re.MULTILINE)
    assert sessions and sessions <= set(jobs)


def test_every_scenario_that_is_named_exists():
    assert set(re.findall(rf"`((?:{'|'.join(TOPICS)})/[a-z0-9-]+)`", MANUAL)) <= {
        *CATALOGUE,
        *(kind.id for kind in coverage_of(items_of([]))),
    }
    assert len(ALL) == len(CATALOGUE)


def test_every_stage_is_explained():
    assert set(STAGES) <= set(re.findall("`([^`]+)`", TEXTS[DOCS / "concepts/judging.md"]))


def test_the_architecture_maps_every_folder():
    folders = {path.parent.relative_to(ROOT).as_posix() for each in PACKAGES for path in (ROOT / each).rglob("*.py")}
    assert folders <= set(re.findall(r"`([\w/]+)/`", TEXTS[DOCS / "concepts/architecture.md"]))


@pytest.mark.parametrize("package", ["neuron_impl", "conformance"])
def test_the_architecture_has_the_layers_that_are_enforced(package):
    (contract,) = (each for each in PROJECT["tool"]["importlinter"]["contracts"] if each.get("containers") == [package])
    cells = re.findall(r"^\| (.*?) \|", TEXTS[DOCS / "concepts/architecture.md"], re.MULTILINE)
    shown = [names for cell in cells if (names := re.findall(rf"`{package}/(\w+)/`", cell))]
    enforced = [layer.split(" | ") for layer in contract["layers"]]
    assert shown == [names for names in enforced if all((ROOT / package / name).is_dir() for name in names)]


# The generated tables


@pytest.mark.parametrize("file", PAGES)
def test_a_generated_page_is_current(file):
    assert TEXTS[TABLES / file] == PAGES[file](), "Run `python -m proofs.pages`."


def test_the_scoreboard_is_current():
    assert (TEXTS[scoreboard.PAGE], TEXTS[scoreboard.README]) == (scoreboard.page(), scoreboard.readme())
    assert {trainer: scoreboard.version_of(trainer) for trainer in scoreboard.summaries()} == TESTED | {"trl": "1.20.0"}


def test_the_table_of_releases_agrees_with_the_fixes_and_the_known_failures():
    text, plan = TEXTS[trl_releases.PAGE], trl_releases.PLAN
    table = re.search(r"^\| Scenario .*?(?=\n\n)", text, re.MULTILINE | re.DOTALL)[0]
    assert text == trl_releases.page(table), "Run `nox -s conformance-trl`, and `python -m proofs.trl_releases`."
    (_, *releases), _, *rows = (line.strip("| ").split(" | ") for line in table.splitlines())
    assert releases == list(plan["releases"])
    marks = {scenario.strip("`"): dict(zip(releases, cells, strict=True)) for scenario, *cells in rows}
    failed, passed = trl_releases.MARKS["fail"], trl_releases.MARKS["pass"]
    for fix in (each for each in plan["fixes"] if each["scenario"] in marks):
        assert [marks[fix["scenario"]][release] for release in fix["releases"]] == [failed, passed]
    failing = {scenario for scenario, by_release in marks.items() if by_release[releases[-1]] == failed}
    released = (ROOT / "tests/released/cf895fe/scenarios.txt").read_text().split()
    run_on_all = {*marks, *(each for each in released if not each.startswith(("offload/", "sharding/", "sync/")))}
    assert failing == set(read_known(SHIPPED / "trl-1.20.yaml")) & run_on_all


def test_a_release_is_held_to_its_side_of_a_fix():
    fix = trl_releases.PLAN["fixes"][0]
    passing, failing = ({fix["scenario"]: {"status": status, "stage": fix["stage"]}} for status in ("pass", "fail"))
    found = [any(trl_releases.surprises(each, results)) for each in fix["releases"] for results in (passing, failing)]
    assert found == [True, False, False, True]
