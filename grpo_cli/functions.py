"""Loading a user's function from FILE.py:FUNCTION."""

import sys
from collections.abc import Callable
from functools import cache
from inspect import isfunction
from pathlib import Path
from types import ModuleType
from typing import Any

from conformance.modules import import_file

from .errors import BadInput


def load_function(reference: str) -> Callable[..., Any]:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name:
        raise BadInput(f"--reward takes FILE.py:FUNCTION, not {reference!r}.")
    if not Path(file).is_file():
        raise BadInput(f"There is no file {file}.")
    module = load_file(Path(file).resolve())
    function = getattr(module, name, None)
    if not callable(function):
        found = [key for key, value in vars(module).items() if isfunction(value) and not key.startswith("_")]
        raise BadInput(f"{file} has no function {name!r}. It has: {', '.join(found) or 'none'}.")
    return function


@cache
def load_file(path: Path) -> ModuleType:
    sys.path.append(str(path.parent))  # So it can import its neighbours; last, so they shadow nothing.
    try:
        return import_file(f"_grpo_reward_{path.stem}", path)
    except Exception as error:
        raise BadInput(f"Importing {path} raised {type(error).__name__}: {error}") from error
