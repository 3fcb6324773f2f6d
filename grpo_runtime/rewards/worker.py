"""Calling a function in a forked process, which is the one way to end any call that takes too long."""

import multiprocessing
import os
import pickle
import signal
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch

from ..processes import kill_all, process_tree, wait_until_orphaned


class WorkerError(Exception):
    """The function raised, died or ran out of time. The message completes "The function ..."."""


class Worker:
    """The process lasts from call to call, so the function keeps its caches and its clients."""

    def __init__(self, function: Callable[[Any], Any], seconds: float) -> None:
        self.function, self.seconds, self.is_busy = function, seconds, False
        self.start()

    def start(self) -> None:
        self.pipe, theirs = multiprocessing.Pipe()
        parent = os.getpid()
        child = fork(lambda: serve(self.function, theirs))
        theirs.close()
        watchdog = fork(lambda: end_with_parent(parent, child))
        self.end = weakref.finalize(self, end, (watchdog, child), parent)

    def submit(self, argument: Any) -> None:
        if self.is_busy:  # With a call that was given up on
            self.end()
        if not self.end.alive:
            self.start()
        self.is_busy, self.deadline = True, time.monotonic() + self.seconds
        with suppress(ConnectionError):  # It has died since the last call, which `result` reports.
            send(self.pipe, argument)

    def result(self) -> Any:
        try:
            if not self.pipe.poll(max(self.deadline - time.monotonic(), 0)):
                self.end()
                raise WorkerError(f"took more than reward_timeout={self.seconds:g} seconds, and was ended")
            value, failure = self.pipe.recv()
        except (EOFError, ConnectionError):
            self.end()
            raise WorkerError("ended its process") from None
        self.is_busy = False
        if failure:
            raise WorkerError(f"raised {failure[0]}") from RuntimeError(f"In the reward's process:\n{failure[1]}")
        return value


def send(pipe: Connection, value: Any) -> None:
    """By value. `pipe.send` would put a tensor in shared memory, through a thread that does not survive a fork."""
    pipe.send_bytes(pickle.dumps(value))


def fork(work: Callable[[], None]) -> int:
    """In a session of its own. Not by multiprocessing, whose daemons may not start processes."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Of any fork beside threads
        child = os.fork()
    if not child:
        try:
            os.setsid()
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)
            work()
        finally:
            os._exit(1)
    return child


def end_with_parent(parent: int, child: int) -> None:
    """End the worker once the trainer is dead. A thread in the worker could not, while a call into C holds the GIL."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    wait_until_orphaned(parent)
    kill_tree(child)


def end(children: tuple[int, ...], parent: int) -> None:
    if os.getpid() == parent:
        for child in children:
            kill_tree(child)
            os.waitpid(child, 0)


def kill_tree(child: int) -> None:
    """With whatever it has started: its group has the orphans, and its descendants those in sessions of their own."""
    tree = process_tree(child)
    with suppress(ProcessLookupError):
        os.killpg(child, signal.SIGKILL)
    kill_all(tree)


def serve(function: Callable[[Any], Any], pipe: Connection) -> None:
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    while True:
        argument = pipe.recv()
        try:
            send(pipe, (function(argument), None))
        except (Exception, SystemExit) as error:
            send(pipe, (None, (f"{type(error).__name__}: {error}", traceback.format_exc())))
