"""Several devices, one process each: plain replicas, FSDP2, tensor parallelism, or a 2-D mesh of those.

Each rank scores its share of a micro-batch, and then all work out the whole micro-batch's loss. The sum of their
gradients is so exactly that of one process, whatever the loss.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo_runtime.launch import check_heads, wants_fsdp


class Ranks:
    def __init__(self, config: Any) -> None:
        self.config, self.size, self.rank = config, config.data_parallel_size, 0
        self.device = torch.device("cuda" if torch.cuda.is_available() and not config.use_cpu else "cpu")
        self.alone = self.size * config.tensor_parallel_size == 1
        self.fsdp = wants_fsdp(config) and self.size > 1
        self.by_head: list[Any] = []  # Modules that see only this rank's heads, and so get a part of their gradient
        if not self.alone:
            shape = (self.size, config.tensor_parallel_size)
            if self.device.type == "cuda":
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            self.mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("data", "tensor"))
            self.rank = self.mesh["data"].get_local_rank()
        self.is_rank_zero = self.alone or dist.get_rank() == 0

    def distribute(self, model: Any, name_of: Callable[[str], str | None]) -> None:
        if self.alone:
            if model.device.type == "cpu":
                model.to(self.device)
            return
        for weight in model.parameters():  # Each rank may have drawn its own adapter.
            dist.broadcast(first := weight.detach().to(self.device), 0)
            weight.detach().copy_(first)
        if self.config.tensor_parallel_size > 1:
            self.split_layers(model, name_of)
        if self.fsdp:
            for layer in [each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]:
                fully_shard(layer, mesh=self.mesh["data"])
            fully_shard(model, mesh=self.mesh["data"], reshard_after_forward=True)  # With both tied embeddings
        model.to(self.device)

    def split_layers(self, model: Any, name_of: Callable[[str], str | None]) -> None:
        """By the model's own plan. Of a LoRA layer, the matrix on the split side is split too (arXiv:2311.03285)."""
        check_heads(model.config, self.config.tensor_parallel_size)
        frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
        for name, module in list(model.named_modules()):
            own = (name_of(name) if name else None) or ""
            for pattern, style in model.config.base_model_tp_plan.items():
                if style not in ("colwise", "rowwise", "replicated_with_grad_allreduce"):
                    raise ValueError(f"tensor_parallel_size is not supported for {pattern}, which is split {style}.")
                suffix = {"colwise": ".lora_B.*", "rowwise": ".lora_A.*"}.get(style)
                if not suffix and fnmatch(own, f"*.{pattern}"):
                    self.by_head.append(module)
                elif type(module) is torch.nn.Linear and any(fnmatch(own, f"*.{pattern}{end}") for end in ("", suffix)):
                    split = ColwiseParallel() if style == "colwise" else RowwiseParallel()
                    parallelize_module(module, self.mesh["tensor"], split)
        for name in frozen:
            model.get_parameter(name).requires_grad_(False)

    def first(self, work: Callable[[], Any]) -> None:
        """Do `work` on the first rank, while the others wait."""
        if self.is_rank_zero:
            work()
        self.all_gather(None)

    def all_gather(self, value: Any) -> list[Any]:
        values = [value] * (1 if self.alone else dist.get_world_size())
        if not self.alone:
            dist.all_gather_object(values, value)
        return values

    def share(self, items: list[Any]) -> list[Any]:
        size = len(items) // self.size
        return items[self.rank * size : (self.rank + 1) * size]

    def gather(self, value: Any) -> list[Any]:
        """The value of each share, from the first of the ranks that hold it."""
        if self.alone:
            return [value]
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values[:: self.config.tensor_parallel_size]

    def joined(self, items: list[Any]) -> list[Any]:
        return [item for share in self.gather(items) for item in share]

    def joined_rows(self, values_BT: Tensor) -> Tensor:
        """The rows of every share. Only this rank's have a gradient."""
        if self.size == 1:
            return values_BT
        shares = [share_BT.to(values_BT.device) for share_BT in self.gather(values_BT.detach().cpu())]
        shares[self.rank] = values_BT
        return pad_sequence([row_T for share_BT in shares for row_T in share_BT], batch_first=True)

    def sum_gradients(self, weights: list[Tensor]) -> None:
        for gradient in (local(weight.grad) for weight in weights if weight.grad is not None):
            if self.fsdp:
                gradient.mul_(self.size)  # FSDP has taken their mean.
            elif self.size > 1:
                dist.all_reduce(gradient, group=self.mesh["data"].get_group())
        for weight in (weight for module in self.by_head for weight in module.parameters()):
            if weight.grad is not None:
                dist.all_reduce(local(weight.grad), group=self.mesh["tensor"].get_group())

    @contextmanager
    def gathered(self, model: Any) -> Iterator[None]:
        """Hold the whole model while sampling, so that no token waits for another rank."""
        modules = [module for module in model.modules() if isinstance(module, FSDPModule)]
        for module in modules:
            module.set_reshard_after_forward(False, recurse=False)
        try:
            if modules:
                model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=self.device))
            yield
        finally:
            for module in modules:
                module.set_reshard_after_forward(True, recurse=False)
                module.reshard()


def local(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def whole(tensor: Tensor) -> Tensor:
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def placed_like(weight: Tensor, value: Tensor) -> Tensor:
    return distribute_tensor(value, weight.device_mesh, weight.placements) if isinstance(weight, DTensor) else value


def clip_gradients(weights: list[Tensor], max_norm: float) -> float:
    """By the norm of the whole gradient, never of this rank's shard. Gives that norm."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    norm = torch.stack([whole(gradient.square().sum()) for gradient in gradients]).sum().sqrt()
    for gradient in gradients:
        local(gradient).mul_((max_norm / (norm + 1e-6)).clamp(max=1))
    return norm.item()
