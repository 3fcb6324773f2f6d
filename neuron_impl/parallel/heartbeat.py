"""Stopping every rank when one fails. A rank that waits in a collective would otherwise wait until its timeout.

A thread in each process talks to the others through the launcher's store, which no collective can block.
"""

import os
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from grpo_runtime import watchdog
from grpo_runtime.terminal import printable
from grpo_runtime.watchdog import PULSE, Trouble, Watchdog

# For this rank to raise by itself, before its process is ended. Either way that is within a minute.
GRACE_AFTER_ERROR, GRACE = 50, 15
TIME_TO_BE_HEARD = 3 * PULSE


class RankError(RuntimeError):
    """Another rank raised, or died."""


class Heartbeat(Watchdog):
    """In a guarded section, a rank that raises, dies or stays frozen ends the others. One in a debugger does not."""

    def __init__(self, all_gather: Callable[[Any], list[Any]], rank: int) -> None:
        self.section = 0  # Guarded sections are numbered, so that a run can go on after an error.
        self.is_guarding = self.has_failed = False
        self.failures: dict[int, tuple[str, float]] = {}  # The first failure of a section, and when to end this process
        self.lost_store: str | None = None
        super().__init__(all_gather, rank)

    def talk(self) -> None:
        super().talk()
        section = self.section
        if self.is_guarding and section not in self.failures and self.store.check([f"failure/{section}"]):
            self.record(section, self.store.get(f"failure/{section}").decode())

    def lose_store(self, error: RuntimeError) -> None:
        super().lose_store(error)
        self.lost_store = (
            f"Rank 0 has died, or its host, which keeps the store of the run ({str(error).splitlines()[0]})."
        )

    def look(self) -> None:
        section = self.section
        super().look()
        if not self.is_guarding:
            return
        if failure := self.lost_store or self.lasting_trouble():
            self.record(section, failure)
        if section in self.failures and time.monotonic() > self.failures[section][1]:
            self.say(f"Rank {self.rank} is stopping. {self.failures[section][0]}")
            os._exit(1)

    def lasting_trouble(self) -> str | None:
        # A rank that raises and then exits is to be known by its error, which may not have been fetched yet.
        limits = {"dead": TIME_TO_BE_HEARD, "stopped": watchdog.SILENCE, "silent": watchdog.SILENCE}
        lasting = [
            each for each, seconds in self.seconds.items() if each.kind in limits and seconds >= limits[each.kind]
        ]
        return self.describe(max(lasting, key=self.seconds.__getitem__)) if lasting else None

    def record(self, section: int, failure: str) -> None:
        grace = GRACE_AFTER_ERROR if " failed:\n" in failure else GRACE
        self.failures.setdefault(section, (failure, time.monotonic() + grace))

    def warning(self, trouble: Trouble) -> str:
        ends = self.is_guarding and trouble.kind == "stopped"
        limit = f" The run ends if it stays so for {watchdog.SILENCE:g} s (GRPO_SILENCE_SECONDS)." if ends else ""
        return super().warning(trouble) + limit

    def announce(self, trace: str) -> RankError:
        text = f"Rank {self.rank} failed:\n{trace}"
        with suppress(RuntimeError):
            self.store.compare_set(f"failure/{self.section}", "", printable(text))  # It takes no lone surrogate.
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
        key, deadline = f"regrouped/{self.section}", time.monotonic() + GRACE
        with suppress(RuntimeError):
            self.store.add(key, 1)
            while time.monotonic() < deadline:
                if self.store.add(key, 0) == len(self.members):
                    return
                time.sleep(PULSE / 5)
        raise RankError("The ranks are out of step since the last error, so this needs a new run.")

    def cause_of_lost_connection(self) -> str | None:
        deadline = time.monotonic() + watchdog.SILENCE + TIME_TO_BE_HEARD
        while self.section not in self.failures and time.monotonic() < deadline:
            time.sleep(PULSE / 5)
        time.sleep(TIME_TO_BE_HEARD)
        return self.failures.get(self.section, (None,))[0]


def is_lost_connection(error: BaseException) -> bool:
    """gloo raises a plain RuntimeError, which names only an address."""
    return isinstance(error, RuntimeError) and ("gloo" in str(error) or type(error).__name__.startswith("Dist"))
