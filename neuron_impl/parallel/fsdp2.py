"""FSDP2, DTensor's tensor parallelism, and their 2-D mesh, with one process for each device."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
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

from ..torch_private import convert_tensors, unshare_forward_hooks
from .collectives import Collectives
from .layout import Casts, Placement, move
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
        topology, self.model = self.topology, model
        shape = topology.data_size, topology.tensor_size
        self.mesh = init_device_mesh(self.backend.device.type, shape, mesh_dim_names=("data", "tensor"))
        self.collectives = Collectives(self.backend, self.mesh["data"].get_group())
        self.by_head = self.apply_tensor_parallel(model)
        # Last, so that a rank reads and converts only its shard of each weight
        if topology.fsdp:
            self.apply_fsdp(model)
            dtypes = {weight: casts[name] for name, weight in model.named_parameters() if name in casts}
            convert_tensors(model, lambda tensor: tensor.to(dtypes.get(tensor, tensor.dtype)))
        else:
            super().distribute(model, casts)
            # A shard that is still a view would keep the full tensor alive.
            convert_tensors(model, lambda tensor: tensor.clone() if isinstance(tensor, DTensor) else tensor)
        self.fsdp_modules = [module for module in model.modules() if isinstance(module, FSDPModule)]

    def apply_tensor_parallel(self, model: Any) -> list[torch.nn.Module]:
        plan = tensor_plan(model, self.topology.tensor_size, self.name_of)
        for module, style in plan.items():
            if style != BY_HEAD:
                trained = [weight.requires_grad for weight in module.parameters()]
                parallelize_module(module, self.mesh["tensor"], STYLES[style](), src_data_rank=None)
                for weight, flag in zip(module.parameters(), trained, strict=True):
                    weight.requires_grad_(flag)  # parallelize_module makes them all trainable.
        return [module for module, style in plan.items() if style == BY_HEAD]

    def apply_fsdp(self, model: Any) -> None:
        for layer in [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)][::-1]:
            self.move_to_device(layer)
            fully_shard(layer, mesh=self.mesh["data"])
        # The policy's head is a view of the model that shares its hooks, and must not run FSDP's hooks a second time.
        unshare_forward_hooks(model)
        self.move_to_device(model)
        # The embeddings and the head are in one group, as they may be tied. Left gathered, it would go stale.
        fully_shard(model, mesh=self.mesh["data"], reshard_after_forward=True)
        model.call_gathered = lambda function: function()
        register_fsdp_forward_method(model, "call_gathered")
        model.generate = partial(self.generate, model.generate)

    def move_to_device(self, module: torch.nn.Module) -> None:
        """FSDP2 would do it by assigning `.data`, which PyTorch refuses between the CPU and a device such as neuron."""
        move(module, lambda _, tensor: self.backend.upload(tensor))

    def generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """PEFT's goes round FSDP's root, and a rank that stopped early would leave the others waiting."""
        if self.is_gathered:
            return generate(*args, **kwargs)
        self.ranks.barrier("model.generate")
        with self.gathered():
            return generate(*args, **kwargs)

    def shards(self) -> list[Tensor]:
        return [self.to_local(weight.detach()) for weight in self.weights]

    def store(self, shards: list[Tensor]) -> None:
        for current, shard in zip(self.shards(), shards, strict=True):
            current.copy_(shard)  # FSDP gathers from the memory that it was given.

    def snapshot(self) -> list[Tensor]:
        return [shard.clone() for shard in self.shards()]

    def initial_copy(self, on_host: list[Tensor]) -> list[Tensor]:
        return self.snapshot()

    def shards_from_host(self, full_tensors: Iterable[Tensor]) -> list[Tensor]:
        def shard_of(weight: Any, full: Tensor) -> Tensor:
            if not isinstance(weight, DTensor):
                return self.backend.upload(full)
            return distribute_tensor(full, weight.device_mesh, weight.placements, src_data_rank=None).to_local().clone()

        return [shard_of(*pair) for pair in zip(self.weights, full_tensors, strict=True)]

    def gather_to_host(self, shards: list[Tensor]) -> list[Tensor]:
        return self.gather_for_saving([self.from_local(*pair) for pair in zip(self.weights, shards, strict=True)])

    def gather_for_saving(self, tensors: list[Tensor]) -> list[Tensor]:
        full_tensors = (each.full_tensor() if isinstance(each, DTensor) else each for each in tensors)
        with torch.no_grad():
            return [full.detach().cpu() for full in full_tensors if self.ranks.is_rank_zero]

    def gradient_of(self, loss: Tensor) -> list[Tensor]:
        """FSDP's hooks need `backward()`, and take the mean over the data-parallel ranks."""
        (loss * (self.ranks.dp_size if self.fsdp_modules else 1)).backward()
        gradients = []
        for weight, shard in zip(self.weights, self.shards(), strict=True):
            gradient, weight.grad = weight.grad, None
            if isinstance(gradient, DTensor) and isinstance(weight, DTensor):
                gradient = gradient.redistribute(placements=weight.placements).to_local()
            gradients.append(torch.zeros_like(shard) if gradient is None else gradient)
        return gradients

    def all_reduce_gradients(self, gradients: list[Tensor]) -> list[Tensor]:
        by_head = {weight for module in self.by_head for weight in module.parameters()}
        for weight, gradient in zip(self.weights, gradients, strict=True):
            if weight in by_head:
                dist.all_reduce(gradient, group=self.mesh["tensor"].get_group())
        return gradients if self.fsdp_modules else super().all_reduce_gradients(gradients)

    def from_local(self, weight: Any, shard: Tensor) -> Tensor:
        if not isinstance(weight, DTensor):
            return shard
        return DTensor.from_local(
            shard, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride()
        )

    def to_local(self, tensor: Tensor) -> Tensor:
        return tensor.to_local() if isinstance(tensor, DTensor) else tensor

    def norm(self, gradients: list[Tensor]) -> Tensor:
        """Of the full gradient: each value counts once, however many ranks hold it."""
        pairs = zip(self.weights, gradients, strict=True)
        total = torch.stack([(each * each).sum() * distinct_shards(weight) for weight, each in pairs]).sum()
        dist.all_reduce(total)
        return (total / self.ranks.world_size).sqrt()

    def with_weights(self, function: Callable[[], Any]) -> Any:
        return self.model.call_gathered(function) if self.fsdp_modules else function()

    @contextmanager
    def gathered(self) -> Iterator[None]:
        for module in self.fsdp_modules:
            module.set_reshard_after_forward(False, recurse=False)
        try:
            with torch.no_grad():
                self.with_weights(lambda: None)  # FSDP takes the first module that runs for its root.
            for module in self.fsdp_modules:
                module.unshard()
            self.is_gathered = True
            yield
        finally:
            self.is_gathered = False
            for module in self.fsdp_modules:
                module.set_reshard_after_forward(True, recurse=False)
                module.reshard()


def distinct_shards(weight: Tensor) -> int:
    if not isinstance(weight, DTensor):
        return 1
    return math.prod(
        size for size, how in zip(weight.device_mesh.shape, weight.placements, strict=True) if not how.is_replicate()
    )
