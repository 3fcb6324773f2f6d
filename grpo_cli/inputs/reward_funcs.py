"""Loading what --reward names: a built-in function, a user's FILE.py:FUNCTION, or a reward model."""

import sys
import warnings
from collections.abc import Callable
from contextlib import chdir
from functools import cache
from importlib.util import find_spec
from inspect import isfunction
from pathlib import Path
from types import ModuleType
from typing import Any

from conformance.api.importing import import_file

from ..errors import BadInput

BUILTIN_REWARDS = ("exact_match", "think_format", "length", "math_answer")


def load_reward(name: str, max_completion_length: int) -> Callable[..., Any] | str:
    """A function, or the name of a reward model."""
    if name in BUILTIN_REWARDS:
        from grpo_runtime.rewards import builtin

        if name == "math_answer" and not find_spec("math_verify"):
            raise BadInput("The reward math_answer needs math-verify. Install it with `pip install math-verify`.")
        return builtin.length_penalty(max_completion_length) if name == "length" else getattr(builtin, name)
    return name.removeprefix("model:") if name.startswith("model:") else load_function(name)


def load_function(reference: str) -> Callable[..., Any]:
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name:
        builtin = ", ".join(BUILTIN_REWARDS)
        raise BadInput(f"--reward takes FILE.py:FUNCTION, model:NAME, or one of {builtin}, not {reference!r}.")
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
    start = Path.cwd()
    try:
        with chdir(start):  # The other options' paths are relative to it.
            module, moved_to = import_file(f"_grpo_reward_{path.stem}", path), Path.cwd()
    except Exception as error:
        raise BadInput(f"Importing {path} raised {type(error).__name__}: {error}") from error
    if moved_to != start:
        warnings.warn(
            f"{path} changes the working directory as it is imported. That is undone, so its functions run in {start}. "
            f"They must open a file in {moved_to} by its full path.",
            stacklevel=1,
        )
    return module
