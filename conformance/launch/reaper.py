"""Ending every process that a check has started, however the check itself ends.

They are found by a variable that they inherit, as one may have lost its parent or begun a session of its own. SIGKILL
leaves the check no time to do this, so a small process, the reaper, waits for its end.
"""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from grpo_runtime.processes import kill_all, process_tree, wait_until_orphaned

MARK = "GRPO_CHECK_RUN"


@contextmanager
def reaping(scratch: Path) -> Iterator[dict[str, str]]:
    """Gives the variable to start processes with. The check's scratch folder, which is unique, is its value."""
    # In a session of its own, so that it outlives a process group that is killed
    command = [sys.executable, "-P", __file__, str(os.getpid()), str(scratch)]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) as reaper:
        try:
            yield {MARK: str(scratch)}
        finally:
            end_processes(scratch)
            reaper.kill()


def processes_of(scratch: Path) -> set[psutil.Process]:
    """With their descendants, which may have been given another environment."""
    found = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # It has ended, or is another user's.
            if process.environ().get(MARK) == str(scratch) and process.pid != os.getpid():
                found |= process_tree(process.pid)
    return found


def end_processes(scratch: Path) -> None:
    killed: set[psutil.Process] = set()
    while found := processes_of(scratch) - killed:  # Again, for any that started meanwhile
        kill_all(found)
        killed |= found


def reap_after(check: int, scratch: Path) -> None:
    wait_until_orphaned(check)
    end_processes(scratch)
    shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    reap_after(int(sys.argv[1]), Path(sys.argv[2]))
