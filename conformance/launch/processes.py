"""Calling a function in new processes, which have touched no device and joined no group.

They are forked from a server that has only imported the heavy libraries, so a process starts in well under a second.
"""

import multiprocessing
import os
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ..api.results import Crash
from ..api.settings import CORES_VARIABLE, SCRATCH_VARIABLE
from ..fixtures.models import new_folder, scratch
from ..trainium.cores import on_own_cores
from .child import Environment, call

HEAVY = (
    "torch_xla",
    "peft",
    "datasets",
    "transformers.modeling_utils",
    "transformers.trainer_callback",
    "trl.trainer.grpo_config",
)
TIME_TO_FOLLOW = 5  # Seconds that the others get once one process has failed, as they may be waiting for it


def apart(function: Callable[..., Any], arguments: tuple[Any, ...], environments: Sequence[Environment]) -> list[Any]:
    """The result of one process for each environment. If any fails, this raises the error nearest to the cause."""
    if CORES_VARIABLE not in os.environ:
        multiprocessing.set_forkserver_preload([name for name in HEAVY if name in sys.modules])
        return launch(multiprocessing.get_context("forkserver"), function, arguments, environments)
    # Not forked, since AWS's libraries read their cores and their flags when they are imported
    with on_own_cores(environments, Path(os.environ.get(SCRATCH_VARIABLE) or scratch().name)) as own:
        return launch(multiprocessing.get_context("spawn"), function, arguments, own)


def launch(
    context: Any, function: Callable[..., Any], arguments: tuple[Any, ...], environments: Sequence[Environment]
) -> list[Any]:
    folder = new_folder()
    outputs = [folder / f"result-{index}" for index in range(len(environments))]
    processes = [
        context.Process(target=call, args=({**os.environ, SCRATCH_VARIABLE: str(folder), **own}, path))
        for own, path in zip(environments, outputs, strict=True)
    ]
    # By file, so that a process unpickles it, and imports what that takes, only once its environment is set.
    (folder / "call").write_bytes(pickle.dumps((function, arguments)))
    try:
        for process in processes:
            process.start()
        deadline = None
        while running := [process.sentinel for process in processes if process.exitcode is None]:
            if any(process.exitcode for process in processes):
                deadline = deadline or time.monotonic() + TIME_TO_FOLLOW
            if not wait(running, deadline and max(deadline - time.monotonic(), 0)):
                break
        statuses = [process.exitcode for process in processes]
    finally:
        for process in processes:
            if process.is_alive():
                process.kill()
                process.join()
    return results_of(outputs, statuses)


def results_of(outputs: list[Path], statuses: list[int | None]) -> list[Any]:
    written = sorted((path for path in outputs if path.exists()), key=lambda path: path.stat().st_mtime_ns)
    results = {path: pickle.loads(path.read_bytes()) for path in written}
    errors = [result for result in results.values() if isinstance(result, Exception)]
    for index, (path, status) in enumerate(zip(outputs, statuses, strict=True)):
        if status is not None and not path.exists():
            errors.insert(0, Crash(f"Process {index} ended with status {status}.", log_of(path)[-4000:]))
    for path in outputs:
        print(log_of(path), end="")
    if errors:
        # A rank that was waiting for the one that failed reports only that.
        raise min(
            errors, key=lambda error: (isinstance(error, Crash), "RankError" in str(error) or "gloo" in str(error))
        )
    return [results[path] for path in outputs]


def log_of(output: Path) -> str:
    log = output.with_suffix(".log")
    return log.read_text(errors="replace") if log.exists() else ""
