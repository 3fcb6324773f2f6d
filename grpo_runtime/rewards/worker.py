"""Calling a function in a forked process, which is the one way to end any call that takes too long."""

import multiprocessing
import os
import signal
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import torch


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
        # Not by multiprocessing, whose daemons may not start processes. Python warns of any fork beside threads.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
        if not child:
            try:
                serve(self.function, theirs, parent)
            finally:
                os._exit(1)
        theirs.close()
        self.end = weakref.finalize(self, end, child, parent)

    def submit(self, argument: Any) -> None:
        if self.is_busy:  # With a call that was given up on
            self.end()
        if not self.end.alive:
            self.start()
        self.is_busy, self.deadline = True, time.monotonic() + self.seconds
        with suppress(ConnectionError):  # It has died since the last call, which `result` reports.
            self.pipe.send(argument)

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


def end(child: int, parent: int) -> None:
    if os.getpid() == parent:
        for kill in (os.killpg, os.kill):  # With whatever it has started
            with suppress(ProcessLookupError):
                kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def serve(function: Callable[[Any], Any], pipe: Connection, parent: int) -> None:
    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os.killpg(0, signal.SIGKILL)

    os.setsid()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    threading.Thread(target=follow_parent, daemon=True).start()
    while True:
        argument = pipe.recv()
        try:
            pipe.send((function(argument), None))
        except (Exception, SystemExit) as error:
            pipe.send((None, (f"{type(error).__name__}: {error}", traceback.format_exc())))
