"""Sums and gathers of device tensors over the replicas."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends import Backend
from .graph_collectives import XlaLink

BUCKET_VALUES = 16 << 20


class Collectives:
    """Over torch.distributed. Tensors on XLA's CPU device, which has no link to other processes, go by the host."""

    def __init__(self, backend: Backend, group: Any = None) -> None:
        self.backend, self.group = backend, group

    def summed(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.in_buckets(tensors, self.sum_of)

    def stacked(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each with a new first axis, for the ranks."""
        return self.in_buckets(tensors, self.stack_of)

    def sum_of(self, flat: Tensor) -> Tensor:
        dist.all_reduce(flat, group=self.group)
        return flat

    def stack_of(self, flat: Tensor) -> Tensor:
        rows = flat.new_empty(dist.get_world_size(self.group), len(flat))
        dist.all_gather_into_tensor(rows.view(-1), flat, self.group)
        return rows

    def in_buckets(self, tensors: list[Tensor], exchange: Any) -> list[Tensor]:
        results = []
        for bucket in buckets(self.backend.download(tensors) if self.backend.name == "xla" else tensors):
            flat = exchange(torch.cat([tensor.flatten() for tensor in bucket]))
            parts = flat.split([tensor.numel() for tensor in bucket], -1)
            results += [part.reshape(*flat.shape[:-1], *own.shape) for part, own in zip(parts, bucket, strict=True)]
        return self.backend.upload(results)


def buckets(tensors: list[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.numel() > BUCKET_VALUES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    yield from filter(None, [bucket])


class XlaCollectives(Collectives):
    """As programs of their own, over the links between XLA devices, as AWS documents for Trainium."""

    def __init__(self, backend: Backend, groups: list[list[int]]) -> None:
        self.link = XlaLink(groups)
        self.sum_program, self.stack_program = backend.program(self.sums), backend.program(self.stacks)

    def summed(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors and self.sum_program(tensors)

    def stacked(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors and self.stack_program(tensors)

    def sums(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(map(self.link.sum, tensors))

    def stacks(self, tensors: list[Tensor]) -> list[Tensor]:
        return [self.link.gather(tensor[None]) for tensor in tensors]


def open_collectives(backend: Backend, groups: list[list[int]]) -> Collectives:
    """Every rank gives all the groups, and gets its own."""
    if backend.name == "xla" and backend.has_links:
        return XlaCollectives(backend, groups)
    return Collectives(backend, dist.new_subgroups_by_enumeration(groups)[0] if len(groups) > 1 else None)
