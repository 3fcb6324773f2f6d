"""Only rank 0 talks to the server. The others hear what came of it."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from threading import Thread
from typing import Any

# The ranks meet this often while they wait, so that a long rollout does not time their collective out.
MEETING_SECONDS = 5


@dataclass
class RankZero:
    is_rank_zero: bool
    all_gather: Callable[[Any], list[Any]]  # Every rank's value, on every rank

    def begin(self, work: Callable[[], Any]) -> Future[Any]:
        task: Future[Any] = Future()

        def run() -> None:
            try:
                task.set_result(work())
            except Exception as error:
                task.set_exception(error)

        if self.is_rank_zero:
            Thread(target=run, daemon=True).start()  # An executor's thread would hold up Ctrl-C.
        return task

    def result(self, task: Future[Any]) -> Any:
        """The same value or the same error on every rank, so that they can still save together."""
        outcome = None
        while outcome is None:
            if self.is_rank_zero and wait([task], MEETING_SECONDS).done:
                outcome = (None, task.exception()) if task.exception() else (task.result(), None)
            outcome = self.all_gather(outcome)[0]
        if outcome[1]:
            raise outcome[1]
        return outcome[0]

    def run(self, work: Callable[[], Any]) -> Any:
        return self.result(self.begin(work))
