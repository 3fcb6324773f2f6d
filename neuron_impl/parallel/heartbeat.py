"""Stopping every rank when one fails. A rank that waits in a collective would otherwise wait until its timeout.

A thread in each process talks to the others through the launcher's store, which no collective can block.
"""

import atexit
import json
import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from torch.distributed import Store

PULSE = 0.5  # Seconds
# After this a rank on another host is taken for dead. Native code that keeps the interpreter's lock is silent too.
SILENCE = float(os.environ.get("GRPO_SILENCE_SECONDS", "35"))
# For this rank to raise by itself, before its process is ended. Either way that is within a minute.
GRACE_AFTER_ERROR, GRACE = 50, 15
TIME_TO_BE_HEARD = 3 * PULSE


class RankError(RuntimeError):
    """Another rank raised, or died."""


def process_space() -> str:
    """Two processes with the same one can see each other, which two containers on one host cannot."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    return socket.gethostname()


def is_running(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


class Heartbeat:
    """Each rank listens for the heartbeat of the next, in a ring."""

    def __init__(self, store: Store, rank: int, world_size: int) -> None:
        self.store, self.rank, self.next_rank = store, rank, (rank + 1) % world_size
        self.section = 0  # Guarded sections are numbered, so that a run can go on after an error.
        self.is_guarding = False
        self.failures: dict[int, tuple[str, float]] = {}  # The first failure of a section, and when to end this process
        self.world_size, self.has_failed, self.last_beat, self.silent_pulses = world_size, False, 0, 0
        store.set(f"grpo/process/{rank}", json.dumps([process_space(), os.getpid()]))
        space, pid = json.loads(store.get(f"grpo/process/{self.next_rank}"))
        self.next_pid = pid if space == process_space() else None
        self.ended = threading.Event()
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()
        atexit.register(self.end)

    def end(self) -> None:
        self.ended.set()
        self.thread.join(PULSE)

    def run(self) -> None:
        while not self.ended.wait(PULSE):
            section = self.section
            if section not in self.failures and (failure := self.listen(section)) and self.is_guarding:
                self.failures[section] = (
                    failure,
                    time.monotonic() + (GRACE_AFTER_ERROR if " failed:\n" in failure else GRACE),
                )
            if self.is_guarding and section in self.failures and time.monotonic() > self.failures[section][1]:
                print(f"Rank {self.rank} is stopping. {self.failures[section][0]}", file=sys.stderr, flush=True)
                os._exit(1)

    def listen(self, section: int) -> str | None:
        key = f"grpo/failure/{section}"
        try:
            self.store.add(f"grpo/beat/{self.rank}", 1)
            if self.is_guarding and self.next_is_dead():
                hint = "" if self.next_pid else " If it is only slow to answer, raise GRPO_SILENCE_SECONDS."
                self.store.compare_set(
                    key, "", f"Rank {self.next_rank} has died, or ended without making this call.{hint}"
                )
            return self.store.get(key).decode() if self.store.check([key]) else None
        except RuntimeError as error:
            return f"Rank 0 has died, or its host, which keeps the store of the run ({str(error).splitlines()[0]})."

    def next_is_dead(self) -> bool:
        if self.next_pid:
            return not is_running(self.next_pid)
        beat = self.store.add(f"grpo/beat/{self.next_rank}", 0)
        self.last_beat, self.silent_pulses = beat, self.silent_pulses + 1 if beat == self.last_beat else 0
        return self.silent_pulses * PULSE > SILENCE

    def announce(self, trace: str) -> RankError:
        text = f"Rank {self.rank} failed:\n{trace}"
        with suppress(RuntimeError):
            self.store.compare_set(f"grpo/failure/{self.section}", "", text)
        return RankError(text)

    @contextmanager
    def guarding(self) -> Iterator[None]:
        if self.is_guarding:
            yield
            return
        self.section, self.is_guarding = self.section + 1, True
        try:
            if self.has_failed:
                self.regroup()
            self.has_failed = True
            yield
            self.has_failed = False
        except RankError:
            raise
        except BaseException as error:
            if is_lost_connection(error) and (failure := self.cause_of_lost_connection()):
                raise RankError(failure) from None
            self.announce(traceback.format_exc())
            self.is_guarding = False
            time.sleep(TIME_TO_BE_HEARD)  # The store may end with this process.
            raise
        finally:
            self.is_guarding = False

    def regroup(self) -> None:
        """After an error, another collective is safe only if every rank has come out of its last."""
        key, deadline = f"grpo/regrouped/{self.section}", time.monotonic() + GRACE
        with suppress(RuntimeError):
            self.store.add(key, 1)
            while time.monotonic() < deadline:
                if self.store.add(key, 0) == self.world_size:
                    return
                time.sleep(PULSE / 5)
        raise RankError("The ranks are out of step since the last error, so this needs a new run.")

    def cause_of_lost_connection(self) -> str | None:
        deadline = time.monotonic() + SILENCE + TIME_TO_BE_HEARD
        while self.section not in self.failures and time.monotonic() < deadline:
            time.sleep(PULSE / 5)
        time.sleep(TIME_TO_BE_HEARD)
        return self.failures.get(self.section, (None,))[0]


def is_lost_connection(error: BaseException) -> bool:
    """gloo raises a plain RuntimeError, which names only an address."""
    return isinstance(error, RuntimeError) and ("gloo" in str(error) or type(error).__name__.startswith("Dist"))
