"""Checkpoint folders: written atomically, and found again."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from .claim import check_idle
from .format import damage_in

SIGNS_OF_A_RUN = ("config.json", "adapter_config.json", "checkpoint-*")
OnRankZero = Callable[[Callable[[], Any]], Any]


class CheckpointError(OSError):
    """A checkpoint could not be written. The earlier ones are as they were."""


def write_checkpoint(folder: Path, write: Callable[[Path], None], first: OnRankZero) -> None:
    unfinished, replaced = (folder.with_name(f"{state}-{folder.name}") for state in ("unfinished", "replaced"))

    def begin() -> None:
        for pattern in ("unfinished-checkpoint-*", "replaced-checkpoint-*"):  # What a kill has left
            for left in folder.parent.glob(pattern):
                shutil.rmtree(left, ignore_errors=True)
        unfinished.mkdir(parents=True)

    def finish() -> None:
        for path in (*unfinished.rglob("*"), unfinished):  # Or a power cut could keep the name and lose the bytes.
            flush(path)
        if folder.exists():
            folder.rename(replaced)
        unfinished.rename(folder)
        flush(folder.parent)
        shutil.rmtree(replaced, ignore_errors=True)

    try:
        first(begin)
        write(unfinished)
        first(finish)
    except Exception as error:
        # The tokenizers library raises a bare Exception for a full disk.
        if not isinstance(error, OSError | SafetensorError) and "os error" not in str(error):
            raise
        shutil.rmtree(unfinished, ignore_errors=True)
        raise CheckpointError(f"{folder} could not be written: {error}. {last_good(folder.parent)}") from None


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checkpoints_in(output_dir: str | Path) -> dict[int, Path]:
    """By step, oldest first."""
    steps = {path.name.removeprefix("checkpoint-"): path for path in Path(output_dir).glob("checkpoint-*")}
    return dict(sorted((int(step), path) for step, path in steps.items() if step.isdecimal()))


def set_aside_after(step: int, output_dir: Path) -> None:
    """A run that has gone back must not find the checkpoints of the way that it left, the next time it is resumed."""
    if later := [path for saved, path in checkpoints_in(output_dir).items() if saved > step]:
        aside = Path(tempfile.mkdtemp(prefix=f"left-at-step-{step}-", dir=output_dir))
        for path in later:
            path.rename(aside / path.name)
        warnings.warn(f"The checkpoints after step {step} have been moved to {aside}.", stacklevel=1)


def last_good(output_dir: Path) -> str:
    found = next((path for path in reversed(checkpoints_in(output_dir).values()) if not damage_in(path)), None)
    return f"The last good checkpoint is {found}." if found else "There is no good checkpoint beside it."


def find_checkpoint(given: str | Path | bool, output_dir: str | Path) -> Path:
    """True stands for the newest in `output_dir` that is complete."""
    if not isinstance(given, bool):
        if damage := damage_in(Path(given)):
            raise ValueError(f"The run cannot be resumed from {given}: {damage}. {last_good(Path(given).parent)}")
        return Path(given)
    passed_over: list[str] = []
    for path in reversed(checkpoints_in(output_dir).values()):
        if not (damage := damage_in(path)):
            if passed_over:
                warnings.warn(f"{' '.join(passed_over)} The run goes on from {path}.", stacklevel=2)
            return path
        passed_over.append(f"{path} cannot be used: {damage}.")
    found = " ".join(
        [f"there is no checkpoint in {output_dir} to go on from. Leave that out to start anew.", *passed_over]
    )
    raise ValueError(f"resume_from_checkpoint=True, but {found}")


def check_unused(output_dir: str | Path, checkpoint: str | Path | bool | None = None) -> None:
    """Before a run begins, so that one which will be refused touches nothing."""
    check_idle(Path(output_dir))
    check_no_model(Path(output_dir), checkpoint)


def check_no_model(folder: Path, checkpoint: str | Path | bool | None = None) -> None:
    goes_on_here = checkpoint is True or (checkpoint and Path(checkpoint).resolve().parent == folder.resolve())
    if not goes_on_here and any(next(folder.glob(sign), None) for sign in SIGNS_OF_A_RUN):
        way_on = ", or go on with that run by resume_from_checkpoint" * bool(checkpoints_in(folder))
        raise FileExistsError(
            f"{folder} already holds a model, which would be overwritten. Give another output_dir{way_on}."
        )
