"""Tensor parallelism (arXiv:1909.08053) and FSDP in the replica style, which is the one that AWS documents.

Each process holds plain tensors, its pieces, and its programs have the collectives written out. So a program is still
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
from .collectives import open_collectives
from .graph_collectives import Across, Link, open_link
from .layout import Casts, Placement, move
from .tp_plan import BY_COLUMN, BY_HEAD, split_axes, tensor_plan

Place = tuple[torch.nn.Module, str]  # Of a weight


class ReplicaPlacement(Placement):
    is_gathered = False

    def distribute(self, model: Any, casts: Casts) -> None:
        topology, self.model = self.ranks.topology, model
        mesh = torch.arange(topology.processes).view(topology.data_size, topology.tensor_size)
        self.tensor, self.data = (open_link(self.backend, groups.tolist()) for groups in (mesh, mesh.T))
        self.collectives = open_collectives(self.backend, mesh.T.tolist())
        self.tensor_collectives = open_collectives(self.backend, mesh.tolist())
        self.part, self.shards = self.ranks.rank % self.tensor.size, self.data.size if topology.fsdp else 1
        self.part_1 = self.backend.upload(torch.tensor([self.part]))  # So that every rank has the same graphs

        plan = tensor_plan(model, self.tensor.size, self.name_of)
        axes = split_axes(plan)
        wholes = {name: (weight.shape, axes.get(weight)) for name, weight in model.named_parameters()}

        def sent(name: str, tensor: Tensor) -> Tensor:
            piece = self.cut(tensor, wholes[name][1]) if name in wholes else tensor
            return self.backend.upload(piece.to(casts.get(name, tensor.dtype), copy=True))

        move(model, sent, always=True)
        self.wholes = {weight: wholes[name] for name, weight in model.named_parameters()}
        self.by_head = {each for module, style in plan.items() if style == BY_HEAD for each in module.parameters()}
        for module, style in plan.items():
            if style != BY_HEAD:
                module.forward = partial(self.by_column if style in BY_COLUMN else self.by_row, module, style)
        if topology.fsdp:
            self.gather_program = self.backend.program(self.all_unsharded)
            for unit, places in units_of(model):
                unit.forward = partial(self.with_shards_gathered, places, unit.forward)

    def cut(self, whole: Tensor, axis: int | None) -> Tensor:
        part = whole if axis is None else whole.chunk(self.tensor.size, axis)[self.part]
        if self.shards == 1:
            return part.contiguous()
        rows = -(-len(part) // self.shards)
        return pad_to(part[self.ranks.share * rows :][:rows], rows, dim=0).contiguous()

    def rows_of(self, weight: Tensor) -> int:
        """In its tensor-parallel part, without the padding of the shards."""
        shape, axis = self.wholes[weight]
        return shape[0] // (self.tensor.size if axis == 0 else 1)

    def by_column(self, layer: Any, style: str, whole: Tensor) -> Tensor:
        part = linear(Across.apply(whole, torch.clone, self.tensor.sum), layer.weight, layer.bias)
        return part if style == "colwise" else Across.apply(part, self.joined_features, self.own_features)

    def by_row(self, layer: Any, style: str, given: Tensor) -> Tensor:
        part = given if style == "rowwise" else Across.apply(given, self.own_features, self.joined_features)
        total = Across.apply(linear(part, layer.weight), self.tensor.sum, torch.clone)
        return total if layer.bias is None else total + layer.bias.to(total.dtype)

    def joined_features(self, part: Tensor) -> Tensor:
        return self.tensor.gather(part[None]).movedim(0, -2).flatten(-2)

    def own_features(self, whole: Tensor) -> Tensor:
        return whole.unflatten(-1, (self.tensor.size, -1)).index_select(-2, self.part_1).squeeze(-2)

    def with_shards_gathered(self, places: list[Place], forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.replaced([] if self.is_gathered else places, self.unsharded):
            return forward(*args, **kwargs)

    def unsharded(self, shards: list[Tensor]) -> list[Tensor]:
        return [Across.apply(each, self.data.gather, self.data.piece_of_sum)[: self.rows_of(each)] for each in shards]

    @torch.no_grad()
    def all_unsharded(self) -> list[Tensor]:
        return [whole * 1 for whole in self.unsharded(list(self.model.parameters()))]

    @contextmanager
    def replaced(self, places: list[Place], gather: Callable[[list[Tensor]], list[Tensor]]) -> Iterator[None]:
        own: list[Any] = [module._parameters[name] for module, name in places]
        shards = list(dict.fromkeys(own))
        found: dict[Tensor, Any] = dict(zip(shards, gather(shards), strict=True))
        try:
            for (module, name), shard in zip(places, own, strict=True):
                module._parameters[name] = found[shard]
            yield
        finally:
            for (module, name), shard in zip(places, own, strict=True):
                module._parameters[name] = shard

    @contextmanager
    def gathered(self) -> Iterator[None]:
        if self.shards == 1:
            yield
            return
        self.backend.follow(self.model)
        wholes = dict(zip(self.model.parameters(), self.gather_program(), strict=True))
        places = [place for _, own in units_of(self.model) for place in own]
        with self.replaced(places, lambda shards: [wholes[each] for each in shards]):
            try:
                self.is_gathered = True
                yield
            finally:
                self.is_gathered = False

    def whole_shape(self, weight: Tensor) -> torch.Size:
        return self.wholes[weight][0]

    def upload(self, wholes: Iterable[Tensor]) -> list[Tensor]:
        pairs = zip(self.weights, wholes, strict=True)
        return [self.backend.upload(self.cut(whole, self.wholes[weight][1]).clone()) for weight, whole in pairs]

    def whole(self, weight: Tensor, piece: Tensor) -> Tensor:
        """On the host of every rank."""
        piece, (_, axis) = piece.detach(), self.wholes.get(weight, (None, None))
        if weight in self.wholes and self.shards > 1:
            (piece,) = self.collectives.stacked([piece])
        if axis is not None:
            (piece,) = self.tensor_collectives.stacked([piece])
        parts = list(self.backend.download(piece)) if axis is not None else [self.backend.download(piece)]
        if weight in self.wholes and self.shards > 1:
            parts = [part.flatten(0, 1)[: self.rows_of(weight)] for part in parts]
        return parts[0] if axis is None else torch.cat(parts, axis)

    def download(self, pieces: list[Tensor]) -> list[Tensor]:
        wholes = map(self.whole, self.weights, pieces)
        return [whole for whole in wholes if self.ranks.is_rank_zero]

    def for_saving(self, tensors: list[Tensor]) -> list[Tensor]:
        return [whole for whole in map(self.whole, tensors, tensors) if self.ranks.is_rank_zero]

    def summed(self, gradients: list[Tensor]) -> list[Tensor]:
        partial_sums = [index for index, weight in enumerate(self.weights) if weight in self.by_head]
        sums = dict(
            zip(partial_sums, self.tensor_collectives.summed([gradients[n] for n in partial_sums]), strict=True)
        )
        gradients = [sums.get(index, gradient) for index, gradient in enumerate(gradients)]
        return gradients if self.shards > 1 else super().summed(gradients)

    def norm(self, gradients: list[Tensor]) -> Tensor:
        """Of the whole gradient: each value counts once, however many ranks hold it."""
        copies = [self.tensor.size if self.wholes[weight][1] is None else 1 for weight in self.weights]
        total_1 = torch.stack([(each * each).sum() / n for each, n in zip(gradients, copies, strict=True)]).sum()[None]
        links: list[Link] = [self.tensor] * (self.tensor.size > 1) + [self.data] * (self.shards > 1)
        for link in links:
            total_1 = link.sum(total_1)
        return total_1[0].sqrt()


def units_of(module: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, list[Place]]]:
    """What is gathered together: each decoder layer, and each other module that has weights of its own."""
    if isinstance(module, GradientCheckpointingLayer) or list(module.parameters(recurse=False)):
        yield module, [(each, name) for each in module.modules() for name, _ in each.named_parameters(recurse=False)]
    else:
        for child in module.children():
            yield from units_of(child)
