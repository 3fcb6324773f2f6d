"""Tensor parallelism (arXiv:1909.08053) and FSDP in the replica style, which is the one that AWS documents.

Each process holds plain tensors, its shards, and its programs have the collectives written out. So a program is still
one graph, under XLA and under torch.compile.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from transformers.modeling_layers import GradientCheckpointingLayer

from ..ops import pad_to
from ..torch_private import parameters_of
from .collectives import open_collectives
from .graph_collectives import ConjugateCollectives, MeshAxis, open_mesh_axis
from .layout import Casts, Placement, move
from .tp_plan import BY_COLUMN, BY_HEAD, split_axes, tensor_plan

WeightRef = tuple[torch.nn.Module, str]  # Of a weight


class ManualPlacement(Placement):
    is_gathered = False

    def distribute(self, model: Any, casts: Casts) -> None:
        topology, self.model = self.topology, model
        mesh = torch.arange(topology.processes).view(topology.data_size, topology.tensor_size)
        self.tp, self.dp = (open_mesh_axis(self.backend, groups.tolist()) for groups in (mesh, mesh.T))
        self.collectives = open_collectives(self.backend, mesh.T.tolist())
        self.tp_collectives = open_collectives(self.backend, mesh.tolist())
        self.tp_rank, self.fsdp_size = self.ranks.rank % self.tp.size, self.dp.size if topology.fsdp else 1
        self.tp_rank_1 = self.backend.upload(torch.tensor([self.tp_rank]))  # So that every rank has the same graphs

        plan = tensor_plan(model, self.tp.size, self.name_of)
        axes = split_axes(plan)
        layouts = {name: (weight.shape, axes.get(weight)) for name, weight in model.named_parameters()}

        def sent(name: str, tensor: Tensor) -> Tensor:
            shard = self.local_shard(tensor, layouts[name][1]) if name in layouts else tensor
            return self.backend.upload(shard.to(casts.get(name, tensor.dtype), copy=True))

        move(model, sent, always=True)
        self.layouts = {weight: layouts[name] for name, weight in model.named_parameters()}
        self.by_head = {each for module, style in plan.items() if style == BY_HEAD for each in module.parameters()}
        for module, style in plan.items():
            if style != BY_HEAD:
                module.forward = partial(
                    self.column_parallel if style in BY_COLUMN else self.row_parallel, module, style
                )
        if topology.fsdp:
            self.gather_program = self.backend.program(self.all_unsharded)
            for unit, refs in fsdp_units(model):
                unit.forward = partial(self.with_shards_gathered, refs, unit.forward)

    def local_shard(self, full: Tensor, axis: int | None) -> Tensor:
        local = full if axis is None else full.chunk(self.tp.size, axis)[self.tp_rank]
        if self.fsdp_size == 1:
            return local.contiguous()
        rows = -(-len(local) // self.fsdp_size)
        return pad_to(local[self.ranks.dp_rank * rows :][:rows], rows, dim=0).contiguous()

    def rows_of(self, weight: Tensor) -> int:
        """In its tensor-parallel shard, without FSDP's padding."""
        shape, axis = self.layouts[weight]
        return shape[0] // (self.tp.size if axis == 0 else 1)

    def column_parallel(self, layer: Any, style: str, full: Tensor) -> Tensor:
        local = linear(ConjugateCollectives.apply(full, torch.clone, self.tp.all_reduce), layer.weight, layer.bias)
        return (
            local
            if style == "colwise"
            else ConjugateCollectives.apply(local, self.all_gather_features, self.local_features)
        )

    def row_parallel(self, layer: Any, style: str, given: Tensor) -> Tensor:
        local = (
            given
            if style == "rowwise"
            else ConjugateCollectives.apply(given, self.local_features, self.all_gather_features)
        )
        total = ConjugateCollectives.apply(linear(local, layer.weight), self.tp.all_reduce, torch.clone)
        return total if layer.bias is None else total + layer.bias.to(total.dtype)

    def all_gather_features(self, local: Tensor) -> Tensor:
        return self.tp.all_gather(local[None]).movedim(0, -2).flatten(-2)

    def local_features(self, full: Tensor) -> Tensor:
        return full.unflatten(-1, (self.tp.size, -1)).index_select(-2, self.tp_rank_1).squeeze(-2)

    def with_shards_gathered(
        self, refs: list[WeightRef], forward: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        with self.replaced([] if self.is_gathered else refs, self.unsharded):
            return forward(*args, **kwargs)

    def unsharded(self, shards: list[Tensor]) -> list[Tensor]:
        return [
            ConjugateCollectives.apply(each, self.dp.all_gather, self.dp.reduce_scatter)[: self.rows_of(each)]
            for each in shards
        ]

    @torch.no_grad()
    def all_unsharded(self) -> list[Tensor]:
        return [full * 1 for full in self.unsharded(list(self.model.parameters()))]

    @contextmanager
    def replaced(self, refs: list[WeightRef], gather: Callable[[list[Tensor]], list[Tensor]]) -> Iterator[None]:
        current: list[Any] = [parameters_of(module)[name] for module, name in refs]
        shards = list(dict.fromkeys(current))
        found: dict[Tensor, Any] = dict(zip(shards, gather(shards), strict=True))
        try:
            for (module, name), shard in zip(refs, current, strict=True):
                parameters_of(module)[name] = found[shard]
            yield
        finally:
            for (module, name), shard in zip(refs, current, strict=True):
                parameters_of(module)[name] = shard

    @contextmanager
    def gathered(self) -> Iterator[None]:
        if self.fsdp_size == 1:
            yield
            return
        self.backend.follow(self.model)
        full_tensors = dict(zip(self.model.parameters(), self.gather_program(), strict=True))
        refs = [ref for _, unit in fsdp_units(self.model) for ref in unit]
        with self.replaced(refs, lambda shards: [full_tensors[each] for each in shards]):
            try:
                self.is_gathered = True
                yield
            finally:
                self.is_gathered = False

    def full_shape(self, weight: Tensor) -> torch.Size:
        return self.layouts[weight][0]

    def shards_from_host(self, full_tensors: Iterable[Tensor]) -> list[Tensor]:
        pairs = zip(self.weights, full_tensors, strict=True)
        return [self.backend.upload(self.local_shard(full, self.layouts[weight][1]).clone()) for weight, full in pairs]

    def full_tensor(self, weight: Tensor, shard: Tensor) -> Tensor:
        """On the host of every rank."""
        shard, (_, axis) = shard.detach(), self.layouts.get(weight, (None, None))
        if weight in self.layouts and self.fsdp_size > 1:
            (shard,) = self.collectives.all_gather([shard])
        if axis is not None:
            (shard,) = self.tp_collectives.all_gather([shard])
        tp_shards = list(self.backend.download(shard)) if axis is not None else [self.backend.download(shard)]
        if weight in self.layouts and self.fsdp_size > 1:
            tp_shards = [local.flatten(0, 1)[: self.rows_of(weight)] for local in tp_shards]
        return tp_shards[0] if axis is None else torch.cat(tp_shards, axis)

    def gather_to_host(self, shards: list[Tensor]) -> list[Tensor]:
        full_tensors = map(self.full_tensor, self.weights, shards)
        return [full for full in full_tensors if self.ranks.is_rank_zero]

    def gather_for_saving(self, tensors: list[Tensor]) -> list[Tensor]:
        return [full for full in map(self.full_tensor, tensors, tensors) if self.ranks.is_rank_zero]

    def all_reduce_gradients(self, gradients: list[Tensor]) -> list[Tensor]:
        partial_sums = [index for index, weight in enumerate(self.weights) if weight in self.by_head]
        sums = dict(
            zip(partial_sums, self.tp_collectives.all_reduce([gradients[n] for n in partial_sums]), strict=True)
        )
        gradients = [sums.get(index, gradient) for index, gradient in enumerate(gradients)]
        return gradients if self.fsdp_size > 1 else super().all_reduce_gradients(gradients)

    def norm(self, gradients: list[Tensor]) -> Tensor:
        """Of the full gradient: each value counts once, however many ranks hold it."""
        copies = [self.tp.size if self.layouts[weight][1] is None else 1 for weight in self.weights]
        total_1 = torch.stack([(each * each).sum() / n for each, n in zip(gradients, copies, strict=True)]).sum()[None]
        axes: list[MeshAxis] = [self.tp] * (self.tp.size > 1) + [self.dp] * (self.fsdp_size > 1)
        for axis in axes:
            total_1 = axis.all_reduce(total_1)
        return total_1[0].sqrt()


def fsdp_units(module: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, list[WeightRef]]]:
    """What is gathered together: each decoder layer, and each other module that has weights of its own."""
    if isinstance(module, GradientCheckpointingLayer) or list(module.parameters(recurse=False)):
        yield module, [(each, name) for each in module.modules() for name, _ in each.named_parameters(recurse=False)]
    else:
        for child in module.children():
            yield from fsdp_units(child)
