"""Forks of the reference, and the faults that are planted in them."""

import inspect
import shutil
import uuid
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import yaml

from conformance.api.importing import import_file
from conformance.oracle import load as oracle
from conformance.subjects.reference import ReferenceSubject


class Fault(NamedTuple):
    name: str
    scenario: str
    stage: str
    file: str
    old: str
    new: str
    is_blind: bool


# A fork that does not check its server, so that it is the suite which must catch the fault
BLINDING = ("serving/engine.py", "if not self.gap <= version.limit:", "if False:")
FAULTS = {
    name: Fault._make([name, *entry["at"], entry["old"], entry["new"], entry.get("blind", False)])
    for name, entry in yaml.safe_load(Path(__file__).with_name("faults.yaml").read_text()).items()
}


def write_fork(folder: Path, file: str | None = None, old: str = "", new: str = "") -> None:
    shutil.copytree(oracle.FOLDER, folder, ignore=shutil.ignore_patterns("__pycache__"))
    if file:
        edit(folder / file, old, new)


def edit(path: Path, old: str, new: str) -> None:
    source = path.read_text()
    if source.count(old) != 1:
        raise ValueError(f"{old!r} must occur once in {path.name}.")
    path.write_text(source.replace(old, new))


def import_fork(parent: Path, *change: str, is_blind: bool = False) -> ModuleType:
    name = f"fork_{uuid.uuid4().hex}"
    write_fork(parent / name, *change)
    if is_blind:
        edit(parent / name / BLINDING[0], *BLINDING[1:])
    return import_file(name, parent / name / "__init__.py")


def faulty(parent: Path, fault: Fault) -> ReferenceSubject:
    return ReferenceSubject(import_fork(parent, fault.file, fault.old, fault.new, is_blind=fault.is_blind).GRPOTrainer)


def name_of(subject: ReferenceSubject) -> str:
    """What another process can load a fork by."""
    return f"{Path(inspect.getfile(subject.trainer_class)).with_name('__init__.py')}:GRPOTrainer"
