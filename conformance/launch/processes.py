"""Calling a function in new processes, which have touched no device and joined no process group.

They are forked from a server that has only imported the heavy libraries, so a process starts in well under a second.
"""

import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from torch.multiprocessing import ProcessExitedException, ProcessRaisedException, start_processes

from ..api.results import DEATH, Crash
from ..api.settings import Environment, Settings, environment
from ..fixtures.folders import new_folder, process_scratch
from ..trainium.cores import on_leased_cores
from . import child

PRELOADED = (
    "torch",
    "torch_xla",
    "peft",
    "datasets",
    "transformers.modeling_utils",
    "transformers.trainer_callback",
    "trl.trainer.grpo_config",
)
TIME_TO_FOLLOW = 5  # Seconds that the others get once one process has failed, as they may be waiting for it

T = TypeVar("T")


def run_in_processes(
    function: Callable[..., T], arguments: tuple[Any, ...], environments: Sequence[Environment]
) -> list[T]:
    """The result of one process for each environment. If any fails, this raises the error nearest to the cause."""
    settings = Settings.current()
    if not settings.neuron_cores:
        multiprocessing.set_forkserver_preload([name for name in PRELOADED if name in sys.modules])
        return launch("forkserver", function, arguments, environments)
    # Spawned with their cores and flags already set, since AWS's libraries read those when they are imported
    locks = Path(settings.scratch or process_scratch().name)
    with on_leased_cores(len(environments), settings.neuron_cores, locks) as neuron, environment(neuron):
        return launch("spawn", function, arguments, environments)


def launch(
    start_method: str, function: Callable[..., T], arguments: tuple[Any, ...], environments: Sequence[Environment]
) -> list[T]:
    files, count = child.Files(new_folder()), len(environments)
    files.call.write_bytes(pickle.dumps((function, arguments)))
    inherited = {**os.environ, **replace(Settings.current(), scratch=str(files.folder)).as_environment()}
    complete = [{**inherited, **each} for each in environments]
    context = start_processes(child.main, (complete, files), count, join=False, start_method=start_method)
    first_to_fail = None
    try:
        while not context.join(grace_period=TIME_TO_FOLLOW):
            continue
    except (ProcessExitedException, ProcessRaisedException) as failure:
        first_to_fail = failure.error_index
        if isinstance(failure, ProcessRaisedException):  # Outside the function, as when its result does not pickle
            with files.log(first_to_fail).open("a") as log:
                log.write(str(failure))
    finally:
        for process in context.processes:  # Any that an interrupt has left running
            process.kill()
            process.join()
    return results_of(files, [process.exitcode for process in context.processes], first_to_fail)


def results_of(files: child.Files, statuses: list[int], first_to_fail: int | None) -> list[Any]:
    paths = [files.result(rank) for rank in range(len(statuses))]
    written = sorted((path for path in paths if path.exists()), key=lambda path: path.stat().st_mtime_ns)
    results = {path: pickle.loads(path.read_bytes()) for path in written}
    errors = [result for result in results.values() if isinstance(result, Exception)]
    for rank, status in enumerate(statuses):
        log = files.log(rank).read_text(errors="replace") if files.log(rank).exists() else ""
        print(log, end="")
        was_stopped = first_to_fail not in (None, rank) and -status in (signal.SIGTERM, signal.SIGKILL)
        if paths[rank] not in results and not was_stopped:
            errors.insert(0, Crash(f"Process {rank} ended with status {status}.", log[-4000:], DEATH))
    if errors:
        raise min(errors, key=distance_from_cause)
    return [results[path] for path in paths]


def distance_from_cause(error: Exception) -> int:
    """A rank that was waiting for the one that failed reports only that. gloo's errors have no class to go by."""
    if not isinstance(error, Crash):
        return 0
    return 2 if error.ended_by == "RankError" or "gloo" in str(error) else 1
