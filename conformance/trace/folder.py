"""Writing the files of a trace, and reading them back. Reading runs no code from them."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoTokenizer

from ..api.results import CannotRun
from .format import FORMAT, Header, Record, Step

HEADER, START, TOKENIZER = "trace.json", "start.safetensors", "tokenizer"
Tensors = Mapping[str, Tensor]
AnyRecord = TypeVar("AnyRecord", bound=Record)


def step_file(step: int, suffix: str) -> str:
    return f"step-{step}.{suffix}"


def steps_in(folder: Path) -> list[int]:
    numbers = (path.stem.removeprefix("step-") for path in folder.glob("step-*.json"))
    return sorted(int(number) for number in numbers if number.isdecimal())


def checksum(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise CannotRun(f"{path} cannot be read: {error.strerror}.") from error


def write_record(path: Path, record: Record) -> None:
    """Whole or not at all, and after the files that it names."""
    partial = path.with_suffix(".partial")
    partial.write_text(record.model_dump_json(), encoding="utf-8")
    partial.replace(path)


def write_tensors(path: Path, kinds: Mapping[str, Tensors]) -> dict[str, str]:
    save_file({f"{kind}/{name}": each.contiguous() for kind in kinds for name, each in kinds[kind].items()}, path)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read it.
    return {path.name: checksum(path)}


def write_start(folder: Path, header: Header, tokenizer: Any, kinds: Mapping[str, Tensors]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save_pretrained(folder / TOKENIZER, save_jinja_files=False)
    checksums = {f"{TOKENIZER}/{path.name}": checksum(path) for path in (folder / TOKENIZER).iterdir()}
    header.checksums = checksums | write_tensors(folder / START, kinds)
    write_record(folder / HEADER, header)


def write_step(folder: Path, step: Step, kinds: Mapping[str, Tensors]) -> None:
    step.checksums = write_tensors(folder / step_file(step.step, "safetensors"), kinds)
    write_record(folder / step_file(step.step, "json"), step)


class StoredTensors(Mapping[str, Tensor]):
    """Those of one kind in a file, each read when it is asked for."""

    def __init__(self, path: Path, kind: str) -> None:
        try:
            self.file = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise CannotRun(f"{path} is damaged or missing: {error}") from error
        keys = self.file.keys()
        self.keys_by_name = {key.partition("/")[2]: key for key in keys if key.partition("/")[0] == kind}

    def __getitem__(self, name: str) -> Tensor:
        return self.file.get_tensor(self.keys_by_name[name])

    def __contains__(self, name: object) -> bool:
        return name in self.keys_by_name

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys_by_name)

    def __len__(self) -> int:
        return len(self.keys_by_name)


@dataclass
class Trace:
    folder: Path
    header: Header
    steps: list[int]  # Those that are there. A step before the chosen ones holds the rollout that they train on.

    @classmethod
    def open(cls, folder: Path) -> "Trace":
        if not folder.is_dir():
            raise CannotRun(f"There is no folder {folder}. To record a script, use --run.")
        if not (folder / HEADER).exists():
            raise CannotRun(
                f"{folder} has no {HEADER}. It is not a trace, or its run ended before the first step to be recorded."
            )
        trace = cls(folder, read_record(folder / HEADER, Header), steps_in(folder))
        if not set(trace.steps) & set(trace.header.steps):
            raise CannotRun(
                f"{folder} holds no finished step. The run ended before step {min(trace.header.steps)} did."
            )
        trace.verify(trace.header.checksums)
        for number in trace.steps:
            trace.verify(trace.step(number).checksums)
        return trace

    def verify(self, checksums: Mapping[str, str]) -> None:
        for name, expected in checksums.items():
            path = self.folder / name
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise CannotRun(f"{self.folder} is damaged: it names the file {name}, which is outside it.")
            if not path.is_file():
                raise CannotRun(f"{path} is missing. Copy the whole folder.")
            if checksum(path) != expected:
                raise CannotRun(f"{path} is damaged: its checksum is not the recorded one. Copy it again.")

    def step(self, number: int) -> Step:
        step = read_record(path := self.folder / step_file(number, "json"), Step)
        if step.step != number:
            raise CannotRun(f"{path} is damaged: it holds step {step.step}.")
        return step

    def tensors(self, step: int, kind: str) -> StoredTensors:
        return StoredTensors(self.folder / step_file(step, "safetensors"), kind)

    def start(self, kind: str) -> StoredTensors:
        return StoredTensors(self.folder / START, kind)

    def tokenizer(self) -> Any:
        try:
            return AutoTokenizer.from_pretrained(self.folder.resolve() / TOKENIZER, trust_remote_code=False)
        except Exception as error:
            raise CannotRun(f"The tokenizer in {self.folder} does not load: {error}") from error


def read_record(path: Path, kind: type[AnyRecord]) -> AnyRecord:
    try:
        data = json.loads(path.read_bytes())
        if isinstance(data, dict) and isinstance(version := data.get("format"), int) and version > FORMAT:
            raise CannotRun(f"{path} has format {version}, and this release reads {FORMAT}. Upgrade grpo-conformance.")
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise CannotRun(
            f"{path} is damaged at {'.'.join(map(str, first['loc'])) or 'its top'}: {first['msg']}."
        ) from error
    except OSError as error:
        raise CannotRun(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise CannotRun(f"{path} is damaged, or was cut short: {error}.") from error
