"""Telling which tools cannot run in threads of their own. TRL calls all in the main thread, so scripts count on it."""

import dis
import inspect
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

# What changes the whole process, or is tied to one thread
NAMES = {"redirect_stdout", "redirect_stderr", "chdir", "signal", "alarm", "get_event_loop", "run_until_complete"}
STREAMS = {"stdin", "stdout", "stderr"}
OBJECTS_OF = ("sqlite3", "playwright")
DEPTH = 4  # Of the calls that are followed

# From a tool whose code has not shown it. The tool may also catch the error, and return it.
WRONG_THREAD = re.compile(
    "signal only works in main thread|SQLite objects created in a thread|There is no current event loop in thread"
    "|cannot switch to a different thread"
)


def needs_main_thread(tool: Any) -> str | None:
    """What it uses that does, as far as its code and the functions that it names show."""
    return next(hazards(tool, None, DEPTH, {}), None)


def hazards(value: Any, owner: Any, depth: int, followed: dict[FunctionType, int]) -> Iterator[str]:
    if (package := str(type(value).__module__).partition(".")[0]) in OBJECTS_OF:
        yield package
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        value, owner = value.__func__, getattr(value, "__self__", owner)
    if wrapped := inspect.getattr_static(value, "__wrapped__", None):  # As by contextmanager
        yield from hazards(wrapped, owner, depth - 1, followed) if depth else ()
    if not isinstance(value, FunctionType) or depth <= followed.get(value, 0) or is_in_the_standard_library(value):
        return
    followed[value] = depth
    instructions = [each for code in nested(value.__code__) for each in dis.get_instructions(code)]
    names = dict.fromkeys(each.argval for each in instructions if each.opcode in dis.hasname)
    yield from (name for name in names if name in NAMES)
    yield from (f"sys.{each.argval}" for each in instructions if each.opname == "STORE_ATTR" and each.argval in STREAMS)
    in_module = (value.__globals__[name] for name in names if name in value.__globals__)
    for holder in (owner, *enclosed_by(value), *in_module):
        for each in (holder, *(inspect.getattr_static(holder, name, None) for name in (*names, "__enter__"))):
            yield from hazards(each, holder, depth - 1, followed)


def enclosed_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is not yet set.
            yield cell.cell_contents


def is_in_the_standard_library(function: FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).partition(".")[0] in sys.stdlib_module_names


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from nested(each)


def process_state() -> dict[str, Any]:
    """What one tool may change under the feet of the others."""
    return {"sys.stdout": sys.stdout, "sys.stderr": sys.stderr, "the working folder": Path.cwd()}
