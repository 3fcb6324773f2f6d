"""Forks of the reference, and the faults that are planted in them."""

import shutil
import sys
import uuid
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import yaml

from conformance.api.importing import import_file
from conformance.oracle import load as oracle
from conformance.subjects.declarations import DEFAULTS
from conformance.subjects.reference import ReferenceSubject

SOURCE = shutil.ignore_patterns("__pycache__")


class Edit(NamedTuple):
    file: str  # From the repository's root
    old: str
    new: str


class Fault(NamedTuple):
    name: str
    scenario: str
    stage: str
    edit: Edit
    is_blind: bool


# A fork that does not check its server, so that it is the suite which must catch the fault
BLINDING = Edit("grpo_runtime/vllm/server_state.py", "if not self.gap <= version.limit:", "if False:")
FAULTS = {
    name: Fault(name, scenario, stage, Edit(file, entry["old"], entry["new"]), entry.get("blind", False))
    for name, entry in yaml.safe_load(Path(__file__).with_name("faults.yaml").read_text()).items()
    for scenario, stage, file in [entry["at"]]
}


def write_fork(folder: Path, *edits: Edit) -> None:
    """A copy of `reference/`. If the runtime is to be edited, the fork holds a copy of that too."""
    shutil.copytree(oracle.FOLDER, folder, ignore=SOURCE)
    if any(each.file.startswith("grpo_runtime/") for each in edits):
        shutil.copytree(oracle.FOLDER.with_name("grpo_runtime"), folder / "grpo_runtime", ignore=SOURCE)
        for path in folder.glob("extras/*.py"):
            path.write_text(path.read_text().replace("from grpo_runtime.", "from ..grpo_runtime."))
    for each in edits:
        edit(folder / each.file.removeprefix("reference/"), each.old, each.new)


def edit(path: Path, old: str, new: str) -> None:
    source = path.read_text()
    if source.count(old) != 1:
        raise ValueError(f"{old!r} must occur once in {path.name}.")
    path.write_text(source.replace(old, new))


def import_fork(parent: Path, *edits: Edit) -> ModuleType:
    name = f"fork_{uuid.uuid4().hex}"
    write_fork(parent / name, *edits)
    return import_file(name, parent / name / "__init__.py")


def faulty(parent: Path, fault: Fault) -> ReferenceSubject:
    trainer_class = import_fork(parent, fault.edit, *[BLINDING] * fault.is_blind).GRPOTrainer
    trainer_class.conformance = {"defaults": DEFAULTS}
    return ReferenceSubject(trainer_class)


def name_of(subject: ReferenceSubject) -> str:
    """What another process can load a fork by."""
    package = sys.modules[subject.trainer_class.__module__.partition(".")[0]]
    return f"{package.__file__}:GRPOTrainer"
