"""The files that a command writes its reports to."""

import os
from pathlib import Path

from conformance.api.results import CannotRun


def check_writable(path: Path) -> None:
    """Now, and not after the run."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise CannotRun(f"The report cannot be written to {path}: {error}") from error
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CannotRun(f"The report cannot be written to {path}. Give a file that you may write.")


def write_report(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise CannotRun(f"The report could not be written to {path}: {error}") from error
