"""The processes of a run, and what they tell each other on the host."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cache, partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from grpo_runtime.devices import device_type, join_processes, opened_accelerator
from grpo_runtime.launch import gather_objects

from ..topology import Topology
from .heartbeat import Heartbeat, RankError

T = TypeVar("T")


@cache
def join_process_group(timeout: timedelta, use_cpu: bool) -> tuple[Any, Heartbeat]:
    """A group for objects on the host, and the heartbeat. Both last as long as the process."""
    join_processes(device_type(use_cpu), timeout)
    return dist.new_group(backend="gloo", timeout=timeout), shared_heartbeat()


@cache
def shared_heartbeat() -> Heartbeat:
    """One for all trainers, whatever their timeouts, since a second would repeat each warning."""
    return Heartbeat(partial(gather_objects, group=dist.new_group(backend="gloo")), dist.get_rank())


class Ranks:
    """The ranks of one tensor-parallel group are next to each other, and hold the same shard of a batch.

    `dp_size` and `tp_size` count processes, so under SPMD both are 1.
    """

    def __init__(self, topology: Topology, timeout_seconds: float = 1800, use_cpu: bool = False) -> None:
        self.topology, self.world_size, self.rank = topology, topology.processes, 0
        self.tp_size = topology.tensor_size if self.world_size > 1 else 1
        if self.world_size > 1:
            self.group, self.heartbeat = join_process_group(timedelta(seconds=timeout_seconds), use_cpu)
            self.rank = dist.get_rank()
        self.dp_size, self.dp_rank = self.world_size // self.tp_size, self.rank // self.tp_size
        self.is_rank_zero, self.is_tp_leader = self.rank == 0, self.rank % self.tp_size == 0

    def dp_slices(self, count: int) -> list[slice]:
        """Of each data-parallel rank's shard of `count` items."""
        return [slice(count * n // self.dp_size, count * (n + 1) // self.dp_size) for n in range(self.dp_size)]

    def dp_shard(self, items: list[T]) -> list[T]:
        return items[self.dp_slices(len(items))[self.dp_rank]]

    def all_gather(self, value: T, call: str = "a step") -> list[T]:
        """`call` names what the user called, to tell them if the ranks have not all made the same call."""
        pairs = gather_objects((call, value), self.group) if self.world_size > 1 else [(call, value)]
        for rank, (other, _) in enumerate(pairs):
            if other != call:
                raise RankError(
                    f"Rank {self.rank} is in {call}, but rank {rank} in {other}. Make each call on every rank."
                )
        return [each for _, each in pairs]

    def all_gather_dp(self, value: T) -> list[T]:
        return self.all_gather(value)[:: self.tp_size]

    def on_each_rank(self, work: Callable[[], T]) -> list[T]:
        """The result of `work` on each rank. If it raises on one, it raises on all, and they stay in step."""
        if self.world_size == 1:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self.all_gather(error if isinstance(error, RankError) else self.heartbeat.announce(traceback.format_exc()))
            error.is_on_every_rank = True  # type: ignore[attr-defined]
            raise
        results: list[Any] = self.all_gather(result)
        for found in results:
            if isinstance(found, RankError):
                found.is_on_every_rank = True  # type: ignore[attr-defined]
                raise found
        return results

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """The result of `work` on rank 0 alone, for which the others wait."""
        return self.on_each_rank(lambda: work() if self.is_rank_zero else None)[0]  # type: ignore[return-value]

    def barrier(self, call: str = "wait_for_everyone") -> None:
        self.all_gather(None, call)

    def give_up_if_failed(self) -> None:
        """For long work in `on_each_rank`. Not under tensor parallelism, where ranks may hear at different tokens."""
        if self.world_size > 1 and self.tp_size == 1 and self.heartbeat.section in self.heartbeat.failures:
            raise RankError(self.heartbeat.failures[self.heartbeat.section][0])

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """For a sampler of the user's that samples with torch's generator, which every rank has seeded alike."""
        kind = opened_accelerator()
        devices = [torch.accelerator.current_device_index()] if kind else []
        with torch.random.fork_rng(devices, enabled=self.world_size > 1, device_type=kind or "cpu"):
            if self.world_size > 1:
                torch.manual_seed(seed)
            yield

    @contextmanager
    def together(self, call: str) -> Iterator[None]:
        """Every rank enters this. If one raises in it or dies, the others stop with that rank's error."""
        with self.heartbeat.guarding() if self.world_size > 1 else nullcontext():
            self.barrier(call)
            yield
            self.barrier(f"the end of {call}")
