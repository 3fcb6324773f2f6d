"""FSDP2, DTensor's tensor parallelism, and their 2-D mesh, with one process for each device."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import copy
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers.modeling_layers import GradientCheckpointingLayer

from .collectives import Collectives
from .layout import Casts, Placement
from .tp_plan import BY_HEAD, tensor_plan

STYLES: dict[str, Callable[[], Any]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
}


class DTensorPlacement(Placement):
    is_gathered = False

    def distribute(self, model: Any, casts: Casts) -> None:
        topology, self.model = self.ranks.topology, model
        shape = topology.data_size, topology.tensor_size
        self.mesh = init_device_mesh(self.backend.device.type, shape, mesh_dim_names=("data", "tensor"))
        self.collectives = Collectives(self.backend, self.mesh["data"].get_group())
        self.by_head = self.split_layers(model)
        if topology.fsdp:
            self.shard(model)
        # Last, so that a rank reads and converts only its own part of each weight
        dtypes = {weight: casts[name] for name, weight in model.named_parameters() if name in casts}
        model._apply(lambda tensor: tensor.to(self.backend.device, dtypes.get(tensor, tensor.dtype)))
        if not topology.fsdp:  # A shard that is still a view would keep the whole weight alive.
            model._apply(lambda tensor: tensor.clone() if isinstance(tensor, DTensor) else tensor)
        self.sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]

    def split_layers(self, model: Any) -> list[torch.nn.Module]:
        plan = tensor_plan(model, self.ranks.topology.tensor_size, self.name_of)
        for module, style in plan.items():
            if style != BY_HEAD:
                trained = [weight.requires_grad for weight in module.parameters()]
                parallelize_module(module, self.mesh["tensor"], STYLES[style](), src_data_rank=None)
                for weight, flag in zip(module.parameters(), trained, strict=True):
                    weight.requires_grad_(flag)  # parallelize_module makes them all trainable.
        return [module for module, style in plan.items() if style == BY_HEAD]

    def shard(self, model: Any) -> None:
        for layer in [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)][::-1]:
            fully_shard(layer, mesh=self.mesh["data"])
        # The policy's head is a view of the model that shares these, and must not run FSDP's hooks a second time.
        for name in ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks"):
            setattr(model, name, copy(getattr(model, name)))
        # The embeddings and the head are in one group, as they may be tied. Left gathered, it would go stale.
        fully_shard(model, mesh=self.mesh["data"], reshard_after_forward=True)
        model.call_gathered = lambda function: function()
        register_fsdp_forward_method(model, "call_gathered")
        model.generate = partial(self.generate, model.generate)

    def generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """PEFT's goes round FSDP's root, and a rank that stopped early would leave the others waiting."""
        if self.is_gathered:
            return generate(*args, **kwargs)
        self.ranks.wait("model.generate")
        with self.gathered():
            return generate(*args, **kwargs)

    def pieces(self) -> list[Tensor]:
        return [self.as_piece(weight.detach()) for weight in self.weights]

    def store(self, pieces: list[Tensor]) -> None:
        for own, piece in zip(self.pieces(), pieces, strict=True):
            own.copy_(piece)  # FSDP gathers from the memory that it was given.

    def snapshot(self) -> list[Tensor]:
        return [piece.clone() for piece in self.pieces()]

    def first_copy(self, on_host: list[Tensor]) -> list[Tensor]:
        return self.snapshot()

    def upload(self, wholes: Iterable[Tensor]) -> list[Tensor]:
        def piece_of(weight: Any, whole: Tensor) -> Tensor:
            if not isinstance(weight, DTensor):
                return self.backend.upload(whole)
            return (
                distribute_tensor(whole, weight.device_mesh, weight.placements, src_data_rank=None).to_local().clone()
            )

        return [piece_of(*pair) for pair in zip(self.weights, wholes, strict=True)]

    def download(self, pieces: list[Tensor]) -> list[Tensor]:
        return self.for_saving([self.as_weight(*pair) for pair in zip(self.weights, pieces, strict=True)])

    def for_saving(self, tensors: list[Tensor]) -> list[Tensor]:
        wholes = (each.full_tensor() if isinstance(each, DTensor) else each for each in tensors)
        with torch.no_grad():
            return [whole.detach().cpu() for whole in wholes if self.ranks.is_rank_zero]

    def gradient_of(self, loss: Tensor) -> list[Tensor]:
        """FSDP's hooks need `backward()`, and take the mean over the shares."""
        (loss * (self.ranks.shares if self.sharded else 1)).backward()
        gradients = []
        for weight, piece in zip(self.weights, self.pieces(), strict=True):
            gradient, weight.grad = weight.grad, None
            if isinstance(gradient, DTensor):
                gradient = gradient.redistribute(placements=weight.placements).to_local()
            gradients.append(torch.zeros_like(piece) if gradient is None else gradient)
        return gradients

    def summed(self, gradients: list[Tensor]) -> list[Tensor]:
        by_head = {weight for module in self.by_head for weight in module.parameters()}
        for weight, gradient in zip(self.weights, gradients, strict=True):
            if weight in by_head:
                dist.all_reduce(gradient, group=self.mesh["tensor"].get_group())
        return gradients if self.sharded else super().summed(gradients)

    def as_weight(self, weight: Any, piece: Tensor) -> Tensor:
        if not isinstance(weight, DTensor):
            return piece
        return DTensor.from_local(
            piece, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
        )

    def as_piece(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def norm(self, gradients: list[Tensor]) -> Tensor:
        """Of the whole gradient: each value counts once, however many ranks hold it."""
        pairs = zip(self.weights, gradients, strict=True)
        total = torch.stack([(each * each).sum() * distinct_pieces(weight) for weight, each in pairs]).sum()
        dist.all_reduce(total)
        return (total / self.ranks.count).sqrt()

    def with_weights(self, function: Callable[[], Any]) -> Any:
        return self.model.call_gathered(function) if self.sharded else function()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        for module in self.sharded:
            module.set_reshard_after_forward(False, recurse=False)
        try:
            with torch.no_grad():
                self.with_weights(lambda: None)  # FSDP takes the first module that runs for its root.
            for module in self.sharded:
                module.unshard()
            self.is_gathered = True
            yield
        finally:
            self.is_gathered = False
            for module in self.sharded:
                module.set_reshard_after_forward(True, recurse=False)
                module.reshard()


def distinct_pieces(weight: Tensor) -> int:
    if not isinstance(weight, DTensor):
        return 1
    return math.prod(
        size for size, how in zip(weight.device_mesh.shape, weight.placements, strict=True) if not how.is_replicate()
    )
