"""Collectives inside a program, between the ranks along one axis of the mesh, and their gradients."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends import Backend
from ..torch_private import functional_collective

Exchange = Callable[[Tensor], Tensor]


class MeshAxis:
    """Over torch.distributed, by the operators that torch.compile takes. Shards lie along the first axis."""

    def __init__(self, groups: list[list[int]]) -> None:
        group: Any = dist.new_subgroups_by_enumeration(groups)[0]
        self.size, self.group = len(groups[0]), group.group_name

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self.call("all_reduce", tensor, "sum")

    def all_gather(self, shard: Tensor) -> Tensor:
        return self.call("all_gather_into_tensor", shard, self.size)

    def reduce_scatter(self, full: Tensor) -> Tensor:
        return self.call("reduce_scatter_tensor", full, "sum", self.size)

    def call(self, name: str, tensor: Tensor, *args: Any) -> Tensor:
        return functional_collective(name, tensor.contiguous(), *args, self.group)


class HostMeshAxis(MeshAxis):
    """XLA's CPU device has no interconnect to other processes. Each exchange goes by the host, and so ends a graph."""

    def call(self, name: str, tensor: Tensor, *args: Any) -> Tensor:
        import torch_xla

        torch_xla.sync(reset_scope=False)
        return super().call(name, tensor.cpu(), *args).to(tensor.device)


class XlaMeshAxis(MeshAxis):
    """Part of the graph, with replica groups, as AWS's neuronx-distributed has them."""

    def __init__(self, groups: list[list[int]]) -> None:
        from torch_xla.core import xla_model

        from ..backends import xla_private

        self.size, self.groups, self.xla, self.xla_private = len(groups[0]), groups, xla_model, xla_private

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self.xla_private.all_reduce(tensor, self.groups)

    def all_gather(self, shard: Tensor) -> Tensor:
        return self.xla.all_gather(shard, 0, self.groups, pin_layout=False)

    def reduce_scatter(self, full: Tensor) -> Tensor:
        return self.xla.reduce_scatter("sum", full, 1.0, 0, self.size, self.groups, pin_layout=False)


def open_mesh_axis(backend: Backend, groups: list[list[int]]) -> MeshAxis:
    return (MeshAxis if backend.name != "xla" else XlaMeshAxis if backend.has_interconnect else HostMeshAxis)(groups)


class ConjugateCollectives(torch.autograd.Function):
    """One collective in the forward pass, and its conjugate in the backward pass: Megatron-LM's f and g."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Exchange, backward: Exchange) -> Tensor:
        ctx.exchange = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.exchange(gradient), None, None
