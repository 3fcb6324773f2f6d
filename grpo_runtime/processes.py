"""Ending the processes that a parent has left behind. It imports no torch, as a small process of its own uses it."""

import os
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

POLL_SECONDS = 0.1


def wait_until_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)


def process_tree(pid: int) -> set[psutil.Process]:
    """A process and its descendants, or none if it has ended."""
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        return {process, *process.children(recursive=True)}
    return set()


def kill_all(processes: Iterable[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
