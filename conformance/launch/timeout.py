"""Ending a worker whose subject hangs, and recording where it was when it hung or died.

pytest-timeout does not serve: it leaves a worker's child processes running, cannot interrupt native code that holds the
GIL, and dumps the stack to a worker's terminal, which xdist discards.
"""

import faulthandler
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ..api.results import DEATH, HANG, Result

TIMED_OUT = "Timeout"  # As faulthandler heads its dump
GRACE = 5


@contextmanager
def time_limited(folder: Path, scenario_id: str, seconds: float) -> Iterator[None]:
    with trace_file(folder, scenario_id).open("w") as trace:

        def stop() -> None:
            print(TIMED_OUT, file=trace, flush=True)
            faulthandler.dump_traceback(trace)
            for child in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    child.kill()
            os._exit(1)

        timer = threading.Timer(seconds, stop)
        faulthandler.enable(trace)
        if seconds:
            timer.start()
            # For native code that hangs and holds the GIL, so that the timer cannot run
            faulthandler.dump_traceback_later(seconds + GRACE, file=trace, exit=True)
        try:
            yield
        finally:
            timer.cancel()
            faulthandler.cancel_dump_traceback_later()
            faulthandler.disable()


def trace_file(folder: Path, scenario_id: str) -> Path:
    return folder / scenario_id.replace("/", "--")


def result_of_death(folder: Path, scenario_id: str, seconds: float) -> Result:
    path = trace_file(folder, scenario_id)
    trace = path.read_text(errors="replace") if path.exists() else ""
    # Other threads, and what called the suite, are of no interest.
    thread = next((block for block in trace.split("\n\n") if " in test_it" in block), trace)
    stack = thread.partition(" in test_it")[0].rpartition("\n")[0]
    if trace.startswith(TIMED_OUT):
        message = f"Stopped at the time limit of {seconds:g} s. If it is only slow, raise --timeout."
        details = {"traceback": stack, "timed_out": True, "ended_by": HANG}
        return Result(scenario_id, "error", "run", None, None, message, seconds, details)
    reason = trace.partition("\n")[0] or "it exited, or was killed"
    details = {"traceback": stack, "ended_by": DEATH}
    return Result(scenario_id, "error", "run", message=f"The process ended: {reason}.", details=details)
