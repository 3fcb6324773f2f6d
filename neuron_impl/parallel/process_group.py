"""The processes of a run, and what they tell each other on the host."""

import atexit
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cache, wraps
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from ..topology import Topology
from .heartbeat import RankError, Watch

T = TypeVar("T")
Method = TypeVar("Method", bound=Callable[..., Any])


@cache
def joined(timeout: timedelta) -> tuple[Any, Watch]:
    """A group for objects on the host, and the watch on the other ranks. Both last as long as the process."""
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=timeout)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    watch = the_watch()
    return dist.new_group(backend="gloo", timeout=timeout), watch


@cache
def the_watch() -> Watch:
    """One for all trainers, whatever their timeouts, since a second would use the same keys of the store."""
    store: Any = dist.distributed_c10d._get_default_store()
    return Watch(store.clone(), dist.get_rank(), dist.get_world_size())


class Ranks:
    """The ranks of one tensor-parallel group are next to each other, and hold the same share of a batch."""

    def __init__(self, topology: Topology, timeout_seconds: float = 1800) -> None:
        self.topology, self.count, self.rank = topology, topology.processes, 0
        self.per_share = topology.tensor_size if self.count > 1 else 1
        if self.count > 1:
            self.group, self.watch = joined(timedelta(seconds=timeout_seconds))
            self.rank = dist.get_rank()
        self.shares, self.share = self.count // self.per_share, self.rank // self.per_share
        self.is_rank_zero, self.leads_share = self.rank == 0, self.rank % self.per_share == 0

    def bounds(self, count: int) -> list[slice]:
        """Of each share of `count` items."""
        return [slice(count * n // self.shares, count * (n + 1) // self.shares) for n in range(self.shares)]

    def own(self, items: list[T]) -> list[T]:
        return items[self.bounds(len(items))[self.share]]

    def all_gather(self, value: T, call: str = "a step") -> list[T]:
        """`call` names what the user called, to tell them if the ranks have not all made the same call."""
        pairs = [(call, value)] * self.count
        if self.count > 1:
            dist.all_gather_object(pairs, (call, value), self.group)
        for rank, (other, _) in enumerate(pairs):
            if other != call:
                raise RankError(
                    f"Rank {self.rank} is in {call}, but rank {rank} in {other}. Make each call on every rank."
                )
        return [each for _, each in pairs]

    def from_shares(self, value: T) -> list[T]:
        return self.all_gather(value)[:: self.per_share]

    def each(self, work: Callable[[], T]) -> list[T]:
        """The result of `work` on each rank. If it raises on one, it raises on all, and they stay in step."""
        if self.count == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self.all_gather(error if isinstance(error, RankError) else self.watch.announce(traceback.format_exc()))
            error.is_on_every_rank = True  # type: ignore[attr-defined]
            raise
        results: list[Any] = self.all_gather(result)
        for found in results:
            if isinstance(found, RankError):
                found.is_on_every_rank = True  # type: ignore[attr-defined]
                raise found
        return results

    def first(self, work: Callable[[], T]) -> T:
        """The result of `work` on the first rank alone, for which the others wait."""
        return self.each(lambda: work() if self.is_rank_zero else None)[0]  # type: ignore[return-value]

    def wait(self, call: str = "wait_for_everyone") -> None:
        self.all_gather(None, call)

    def give_up_if_failed(self) -> None:
        """For long work inside `each`. A tensor-parallel group cannot, as its ranks may hear at different tokens."""
        if self.count > 1 and self.per_share == 1 and self.watch.stretch in self.watch.heard:
            raise RankError(self.watch.heard[self.watch.stretch][0])

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """For a sampler of the user's that draws from torch's generator, which every rank has seeded alike."""
        devices = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        with torch.random.fork_rng(devices, enabled=self.count > 1):
            if self.count > 1:
                torch.manual_seed(seed)
            yield

    @contextmanager
    def together(self, call: str) -> Iterator[None]:
        """Every rank enters this. If one raises in it or dies, the others stop with that rank's error."""
        with self.watch.guarding() if self.count > 1 else nullcontext():
            self.wait(call)
            yield
            self.wait(f"the end of {call}")


def on_every_rank(method: Method) -> Method:
    """For a method of something that has `ranks`."""

    @wraps(method)
    def together(self: Any, *args: Any, **kwargs: Any) -> Any:
        with self.ranks.together(method.__name__):
            return method(self, *args, **kwargs)

    return cast(Method, together)
