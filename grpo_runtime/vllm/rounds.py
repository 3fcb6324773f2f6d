"""Sampling for ranks that each ask as often as they need, as their episodes or a `rollout_func` do."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .client import EngineError
from .protocol import Completion, Request
from .rank_zero import RankZero
from .server_state import Engine

Ask = Callable[[list[Request]], list[Completion]]


@contextmanager
def in_rounds(engine: Engine, rank_zero: RankZero, rank: int) -> Iterator[Ask]:
    """Every rank enters this. A round takes the requests of all, so one that has finished goes on with none."""

    def one_round(requests: list[Request] | None) -> list[Completion] | None:
        """None once every rank has finished."""
        by_rank = rank_zero.all_gather(requests)
        if all(each is None for each in by_rank):
            return None
        together = [request for each in by_rank for request in each or ()]
        completions = rank_zero.run(lambda: engine.sample(together)) if together else []
        start = sum(request["n"] for each in by_rank[:rank] for request in each or ())
        return completions[start : start + sum(request["n"] for request in requests or ())]

    def finish() -> None:
        failure = None
        while True:
            try:
                if one_round(None) is None:
                    break
            except EngineError as error:  # The others get it too, and then finish.
                failure = error
        if failure:
            raise failure

    try:
        yield lambda requests: one_round(requests) or []
    except Exception:  # Not after Ctrl-C, when the others may be gone
        finish()
        raise
    finish()
