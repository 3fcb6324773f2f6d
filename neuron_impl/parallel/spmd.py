"""FSDP and tensor parallelism on XLA: one process says how tensors are laid out, and the compiler adds the collectives.

A row holds the tokens of every data-parallel device, and is split along its length.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch_xla.distributed import spmd
from transformers.modeling_layers import GradientCheckpointingLayer

from .layout import Casts, Placement, kept_value, move
from .tp_plan import split_axes, tensor_plan

Spec = tuple[str | None, ...]  # The axis of the mesh that splits each axis of a tensor


class SpmdPlacement(Placement):
    def distribute(self, model: Any, casts: Casts) -> None:
        topology = self.topology
        shape = topology.data_size, topology.tensor_size
        self.mesh = spmd.Mesh(np.arange(topology.spmd_devices), shape, ("data", "tensor"))
        axes = split_axes(tensor_plan(model, topology.tensor_size, self.name_of))
        specs = {name: self.spec_of(weight, axes.get(weight)) for name, weight in model.named_parameters()}

        def sent(name: str, tensor: Tensor) -> Tensor:
            # An upload waits until the layout is known, so each device gets its shard alone.
            on_device = tensor.to(casts.get(name, tensor.dtype)).to(self.backend.device)
            return self.marked(on_device, specs.get(name, (None,) * tensor.ndim))

        move(model, sent)
        self.specs = {weight: specs[name] for name, weight in model.named_parameters()}
        self.gather_program = self.backend.program(self.unsharded_weights)
        for layer in (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)):
            layer.register_forward_hook(self.shard_output)

    def spec_of(self, weight: Tensor, split_axis: int | None) -> Spec:
        spec: list[str | None] = [None] * weight.ndim
        if split_axis is not None:
            spec[split_axis] = "tensor"
        if self.topology.fsdp and None in spec:
            spec[max((axis for axis in range(weight.ndim) if not spec[axis]), key=weight.size)] = "data"
        return tuple(spec)

    def marked(self, tensor: Tensor, spec: Spec) -> Tensor:
        if tensor.ndim:
            spmd.mark_sharding(tensor, self.mesh, spec)
        return tensor

    def shard_output(self, layer: Any, inputs: Any, output: Any) -> Any:
        """Without this the compiler may split the activations as the weights are, and never gather those."""
        hidden_BLD = output if isinstance(output, Tensor) else output[0]
        hidden_BLD = self.split(hidden_BLD, (0, 1))
        return hidden_BLD if isinstance(output, Tensor) else (hidden_BLD, *output[1:])

    def shard_batch(self, tensor: Tensor, heads_axis: int | None = None) -> Tensor:
        return self.split(tensor, (0,), heads_axis)

    def merge_batch_and_heads(self, cache_BgCd: Tensor) -> Tensor:
        """They stay apart, since each is sharded over another axis of the mesh."""
        return cache_BgCd

    def split(self, tensor: Tensor, batch_axes: tuple[int, ...], heads_axis: int | None = None) -> Tensor:
        """Along the first of `batch_axes` that divides evenly, if any does."""
        topology, spec = self.topology, list[str | None]([None] * tensor.ndim)
        if even := [axis for axis in batch_axes if tensor.shape[axis] % topology.data_size == 0]:
            spec[even[0]] = "data"
        if heads_axis is not None and tensor.shape[heads_axis] % topology.tensor_size == 0:
            spec[heads_axis] = "tensor"
        return spmd.mark_sharding_with_gradients(tensor, self.mesh, tuple(spec))

    def sharded_like_weights(self, shards: list[Tensor]) -> list[Tensor]:
        return [self.marked(shard, self.specs[weight]) for weight, shard in zip(self.weights, shards, strict=True)]

    def shards_from_host(self, full_tensors: Iterable[Tensor]) -> list[Tensor]:
        return self.sharded_like_weights(super().shards_from_host(full_tensors))

    def zeros(self) -> list[Tensor]:
        return self.shards_from_host([torch.zeros(weight.shape) for weight in self.weights])

    def sharded_weights(self) -> list[Tensor]:
        return [weight for weight, spec in self.specs.items() if "data" in spec]

    @torch.no_grad()
    def unsharded_weights(self) -> list[Tensor]:
        def without_data(spec: Spec) -> Spec:
            return tuple(None if axis == "data" else axis for axis in spec)

        return [self.marked(weight * 1, without_data(self.specs[weight])) for weight in self.sharded_weights()]

    @contextmanager
    def gathered(self) -> Iterator[None]:
        weights = self.sharded_weights()
        shards = list(map(kept_value, weights))
        try:
            for weight, full in zip(weights, self.gather_program() if weights else [], strict=True):
                weight.data = full
            yield
        finally:
            for weight, shard in zip(weights, shards, strict=True):
                weight.data = shard
