"""The folder that a trace goes to. An earlier trace there is added to or moved aside, and never written over."""

import os
import warnings
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from ..api.results import CannotRun
from ..trace.folder import HEADER, START, TOKENIZER, Tensors, read_record, steps_in, write_record, write_start
from ..trace.format import Header

DIFFER_ON_RESUME = ("resume_from_checkpoint",)


def check_destination(folder: Path) -> None:
    """Now, and not at the first step to be recorded."""
    existing = next(path for path in (folder, *folder.parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise ValueError(f"A trace cannot be written to {folder}: {existing} is not a folder that you may write.")
    names = [path.name for path in folder.iterdir()] if existing == folder else []
    if others := [
        name for name in names if name not in (START, TOKENIZER) and not name.startswith(("trace.", "step-", "."))
    ]:
        raise ValueError(f"{folder} holds other files, such as {min(others)}. Give the trace a folder of its own.")


def begin_trace(folder: Path, header: Header, first_step: int, tokenizer: Any, start: Mapping[str, Tensors]) -> None:
    if (earlier := earlier_part(folder, header, first_step)) is not None:
        earlier.steps = sorted({*earlier.steps, *header.steps})
        write_record(folder / HEADER, earlier)
        return
    if folder.exists() and any(folder.iterdir()):
        aside = next(path for number in count(1) if not (path := Path(f"{folder}.{number}")).exists())
        folder.rename(aside)
        warnings.warn(f"The trace that was in {folder} is now in {aside}.", stacklevel=1)
    write_start(folder, header, tokenizer, start)


def earlier_part(folder: Path, header: Header, first_step: int) -> Header | None:
    """The header that is there, if this run goes on from the one that wrote it."""
    try:
        earlier = read_record(folder / HEADER, Header)
    except CannotRun:
        return None
    ignored: Any = {"steps": True, "checksums": True, "options": set(DIFFER_ON_RESUME)}
    is_same = earlier.model_dump_json(exclude=ignored) == header.model_dump_json(exclude=ignored)
    return earlier if is_same and first_step > max(steps_in(folder), default=first_step) else None
