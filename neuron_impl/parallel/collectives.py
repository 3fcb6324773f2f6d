"""All-reduce and all-gather of lists of device tensors, between programs."""

from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends import Backend
from .graph_collectives import XlaMeshAxis

BUCKET_VALUES = 16 << 20


class Collectives:
    """Over torch.distributed. XLA's CPU device has no interconnect, so its tensors go by the host."""

    def __init__(self, backend: Backend, group: dist.ProcessGroup | None = None) -> None:
        self.backend, self.group = backend, group

    def all_reduce(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.in_buckets(tensors, self.reduce_bucket)

    def all_gather(self, tensors: list[Tensor]) -> list[Tensor]:
        """Each with a new first axis, for the ranks."""
        return self.in_buckets(tensors, self.gather_bucket)

    def reduce_bucket(self, flat: Tensor) -> Tensor:
        dist.all_reduce(flat, group=self.group)
        return flat

    def gather_bucket(self, flat: Tensor) -> Tensor:
        rows = flat.new_empty(dist.get_world_size(self.group), len(flat))
        dist.all_gather_into_tensor(rows.view(-1), flat, self.group)
        return rows

    def in_buckets(self, tensors: list[Tensor], exchange: Callable[[Tensor], Tensor]) -> list[Tensor]:
        results = []
        for bucket in buckets(self.backend.download(tensors) if self.backend.name == "xla" else tensors):
            flat = exchange(torch.cat([tensor.flatten() for tensor in bucket]))
            parts = flat.split([tensor.numel() for tensor in bucket], -1)
            results += [
                part.reshape(*flat.shape[:-1], *tensor.shape) for part, tensor in zip(parts, bucket, strict=True)
            ]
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
    """As separate programs, over the interconnect of XLA devices, as AWS documents for Trainium."""

    def __init__(self, backend: Backend, groups: list[list[int]]) -> None:
        self.axis = XlaMeshAxis(groups)
        self.reduce_program, self.gather_program = backend.program(self.reduced), backend.program(self.gathered)

    def all_reduce(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors and self.reduce_program(tensors)

    def all_gather(self, tensors: list[Tensor]) -> list[Tensor]:
        return tensors and self.gather_program(tensors)

    def reduced(self, tensors: list[Tensor]) -> list[Tensor]:
        return list(map(self.axis.all_reduce, tensors))

    def gathered(self, tensors: list[Tensor]) -> list[Tensor]:
        return [self.axis.all_gather(tensor[None]) for tensor in tensors]


def open_collectives(backend: Backend, groups: list[list[int]]) -> Collectives:
    """Every rank gives all the groups, and gets the one that it is in."""
    if backend.name == "xla" and backend.has_interconnect:
        return XlaCollectives(backend, groups)
    return Collectives(backend, dist.new_subgroups_by_enumeration(groups)[0] if len(groups) > 1 else None)
