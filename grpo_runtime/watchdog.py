"""Naming a rank that is frozen, for which the others would wait in silence until their collective times out.

Nothing here measures progress, so a slow reward or a long compile is no alarm. The kernel says whether a rank on this
host is stopped. Hosts pass that on through the launcher's store, and one that says nothing at all is silent.
"""

import atexit
import json
import os
import socket
import sys
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from torch.distributed import PrefixStore

from .terminal import printable
from .torch_private import own_store_client

# Time is counted in pulses, and not by the clock, so that a job which is suspended as a whole can be resumed.
PULSE = 0.5  # Seconds
PAUSE = 5  # A profiler stops a process for less.
# Native code that keeps the interpreter's lock in every rank of a host makes it silent too.
SILENCE = float(os.environ.get("GRPO_SILENCE_SECONDS", "35"))
PULSES_TO_ANSWER = 4  # For the store
KINDS = {
    psutil.STATUS_ZOMBIE: "dead",
    psutil.STATUS_DEAD: "dead",
    psutil.STATUS_STOPPED: "stopped",
    psutil.STATUS_TRACING_STOP: "traced",
}


class Member(NamedTuple):
    host: str  # As `process_space` gives it
    hostname: str
    pid: int


class Trouble(NamedTuple):
    kind: str  # dead, stopped, traced or silent
    rank: int  # Of a silent host, its first


def process_space() -> str:
    """Two processes with the same one can see each other, which two containers on one host cannot."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text() + str(Path("/proc/self/ns/pid").readlink())
    return socket.gethostname()


def kind_of_trouble(pid: int) -> str | None:
    with suppress(psutil.NoSuchProcess):
        return KINDS.get(psutil.Process(pid).status())
    return "dead"


class Watchdog:
    """It only warns. One thread talks to the store and another looks, as the store may be in the frozen process."""

    def __init__(self, all_gather: Callable[[Any], list[Any]], rank: int) -> None:
        gathered = all_gather((Member(process_space(), socket.gethostname(), os.getpid()), uuid.uuid4().hex))
        self.rank, self.members = rank, [member for member, _ in gathered]
        # The launcher's store still has the keys of a run that it has restarted.
        self.store = PrefixStore(f"grpo/{gathered[0][1]}", own_store_client())
        hosts: dict[str, list[int]] = {}
        for each, member in enumerate(self.members):
            hosts.setdefault(member.host, []).append(each)
        self.neighbours = hosts.pop(self.members[rank].host)
        self.other_hosts = {ranks[0]: ranks for ranks in hosts.values()}  # A host goes by its first rank.
        self.beats = count()
        self.heard: dict[int, bytes] = {}  # From each other host, most recently
        self.heard_before: dict[int, bytes] = {}
        self.unanswered, self.has_store = 0, True
        self.seconds: dict[Trouble, float] = {}  # For how long each has lasted
        self.warned: set[Trouble] = set()
        self.ended = threading.Event()
        self.threads = [threading.Thread(target=job, daemon=True) for job in (self.keep_talking, self.keep_looking)]
        for thread in self.threads:
            thread.start()
        atexit.register(self.end)

    def end(self) -> None:
        self.ended.set()
        for thread in self.threads:
            thread.join(PULSE)

    def keep_talking(self) -> None:
        try:
            for first in self.other_hosts:  # A read would wait for a host that froze before its first beat.
                self.store.compare_set(f"beat/{first}", "", json.dumps([first, None, []]))
            while not self.ended.wait(PULSE):
                self.talk()
                self.unanswered = 0
            if self.other_hosts:
                self.beat([Trouble("dead", self.rank)])  # So that they do not take this host for a silent one
        except RuntimeError as error:
            self.lose_store(error)

    def talk(self) -> None:
        if self.other_hosts:
            self.beat(self.troubles_here())
            beats = self.store.multi_get([f"beat/{first}" for first in self.other_hosts])  # type: ignore[attr-defined]
            self.heard = dict(zip(self.other_hosts, beats, strict=True))

    def beat(self, troubles: list[Trouble]) -> None:
        """Any rank speaks for its whole host, and never says the same twice."""
        self.store.set(f"beat/{self.neighbours[0]}", json.dumps([self.rank, next(self.beats), troubles]))

    def lose_store(self, error: RuntimeError) -> None:
        """It has ended with its process, which is not to be frozen."""
        self.has_store = False

    def keep_looking(self) -> None:
        while not self.ended.wait(PULSE):
            self.look()

    def look(self) -> None:
        self.unanswered += 1
        troubles = [*self.troubles_here(), *self.troubles_elsewhere()]
        self.seconds = {trouble: self.seconds.get(trouble, 0) + PULSE for trouble in troubles}
        self.warned &= set(troubles)
        for trouble, seconds in self.seconds.items():
            is_due = seconds >= (SILENCE if trouble.kind == "silent" else min(PAUSE, SILENCE))
            if is_due and trouble.kind != "dead" and trouble not in self.warned:
                self.warned.add(trouble)
                self.say(f"Rank {self.rank} warns: {self.warning(trouble)}")

    def troubles_here(self) -> list[Trouble]:
        others = (rank for rank in self.neighbours if rank != self.rank)
        return [Trouble(kind, rank) for rank in others if (kind := kind_of_trouble(self.members[rank].pid))]

    def troubles_elsewhere(self) -> list[Trouble]:
        if not self.has_store:
            return []
        if self.unanswered > PULSES_TO_ANSWER:  # Rank 0's host keeps the store, and without it no other is heard.
            return [Trouble("silent", 0)] if 0 in self.other_hosts else []
        before, troubles = self.heard_before, []
        self.heard_before = heard = self.heard
        for first, beat in heard.items():
            reported = [Trouble(*each) for each in json.loads(beat)[-1]]
            troubles += reported or ([Trouble("silent", first)] if beat == before.get(first) else [])
        return troubles

    def warning(self, trouble: Trouble) -> str:
        resume = f" `kill -CONT {self.members[trouble.rank].pid}` resumes it." if trouble.kind == "stopped" else ""
        return self.describe(trouble) + resume

    def describe(self, trouble: Trouble) -> str:
        rank, member = trouble.rank, self.members[trouble.rank]
        if trouble.kind == "dead":
            return f"Rank {rank} has died, or ended without making this call."
        if trouble.kind == "silent":
            ranks = self.other_hosts[rank]
            who = f"Ranks {', '.join(map(str, ranks))} have died or" if ranks[1:] else f"Rank {rank} has died or"
            return (
                f"{who} frozen: {member.hostname} has not answered for {SILENCE:g} s. "
                "If it is only slow to answer, raise GRPO_SILENCE_SECONDS."
            )
        cause = "a debugger" if trouble.kind == "traced" else "a signal"
        return f"Rank {rank} is frozen: {cause} has stopped process {member.pid} on {member.hostname}."

    def say(self, text: str) -> None:
        with suppress(OSError, ValueError):  # A stream that is closed must not end the watch.
            print(printable(text), file=sys.stderr, flush=True)
