"""Collectives inside a program, between the ranks along one axis of the mesh, and their gradients."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends import Backend

Exchange = Callable[[Tensor], Tensor]


class Link:
    """Over torch.distributed, by the operators that torch.compile takes. Pieces lie along the first axis."""

    def __init__(self, groups: list[list[int]]) -> None:
        own: Any = dist.new_subgroups_by_enumeration(groups)[0]
        self.size, self.group = len(groups[0]), own.group_name

    def sum(self, tensor: Tensor) -> Tensor:
        return self.call("all_reduce", tensor, "sum")

    def gather(self, piece: Tensor) -> Tensor:
        return self.call("all_gather_into_tensor", piece, self.size)

    def piece_of_sum(self, whole: Tensor) -> Tensor:
        return self.call("reduce_scatter_tensor", whole, "sum", self.size)

    def call(self, name: str, tensor: Tensor, *args: Any) -> Tensor:
        operators = torch.ops._c10d_functional
        return operators.wait_tensor(getattr(operators, name)(tensor.contiguous(), *args, self.group))


class HostLink(Link):
    """XLA's CPU device has no link to other processes. Each exchange goes by the host, and so ends a graph."""

    def call(self, name: str, tensor: Tensor, *args: Any) -> Tensor:
        import torch_xla

        torch_xla.sync(reset_scope=False)
        return super().call(name, tensor.cpu(), *args).to(tensor.device)


class XlaLink(Link):
    """Part of the graph, with replica groups, as AWS's neuronx-distributed has them."""

    def __init__(self, groups: list[list[int]]) -> None:
        from torch_xla import _XLAC
        from torch_xla.core import xla_model

        self.size, self.groups, self.xla, self.core = len(groups[0]), groups, xla_model, _XLAC

    def sum(self, tensor: Tensor) -> Tensor:
        # xla_model's own leaves it out where it sees one device, as it does when graphs are only traced.
        return self.core._xla_all_reduce("sum", tensor, 1.0, self.groups, False)

    def gather(self, piece: Tensor) -> Tensor:
        return self.xla.all_gather(piece, 0, self.groups, pin_layout=False)

    def piece_of_sum(self, whole: Tensor) -> Tensor:
        return self.xla.reduce_scatter("sum", whole, 1.0, 0, self.size, self.groups, pin_layout=False)


def open_link(backend: Backend, groups: list[list[int]]) -> Link:
    return (Link if backend.name != "xla" else XlaLink if backend.has_links else HostLink)(groups)


class Across(torch.autograd.Function):
    """One exchange on the way forward, and another on the way back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, forward: Exchange, backward: Exchange) -> Tensor:
        ctx.exchange = backward
        return forward(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.exchange(gradient), None, None
