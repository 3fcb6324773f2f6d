"""Several devices, one process each: plain replicas, FSDP2, tensor parallelism, or a 2-D mesh of those.

Each data-parallel rank scores its shard of a micro-batch. After an all-gather, all work out the whole micro-batch's
loss. The sum of their gradients is then exactly that of one process, whatever the loss.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo_runtime.devices import device_type, join_processes, open_device
from grpo_runtime.launch import check_heads, gather_objects, wants_fsdp
from grpo_runtime.watchdog import Watchdog

from ..model import to_device
from .config import RunConfig
from .param_names import NameOf

Item = TypeVar("Item")


@cache
def start_watchdog() -> Watchdog:
    """One for the process, however many trainers it builds."""
    return Watchdog(gather_objects, dist.get_rank())


class Ranks:
    def __init__(self, config: RunConfig) -> None:
        self.config, self.dp_size, self.dp_rank = config, config.data_parallel_size, 0
        self.is_single_process = self.dp_size * config.tensor_parallel_size == 1
        self.fsdp = wants_fsdp(config.runtime) and self.dp_size > 1
        # Modules that see only this rank's heads, and so get a part of their gradient
        self.per_head: list[torch.nn.Module] = []
        if not self.is_single_process:
            join_processes(device_type(config.use_cpu))
        self.device = open_device(config.use_cpu)
        if not self.is_single_process:
            shape = (self.dp_size, config.tensor_parallel_size)
            start_watchdog()
            self.mesh = init_device_mesh(self.device.type, shape, mesh_dim_names=("data", "tensor"))
            self.dp_rank = self.mesh["data"].get_local_rank()
        self.is_rank_zero = self.is_single_process or dist.get_rank() == 0

    def distribute(self, model: PreTrainedModel, name_of: NameOf) -> None:
        if self.is_single_process:
            if model.device.type == "cpu":
                to_device(model, self.device)
            return
        for weight in model.parameters():  # Each rank may have drawn another adapter.
            dist.broadcast(first := weight.detach().to(self.device), 0)
            weight.detach().copy_(first)
        if self.config.tensor_parallel_size > 1:
            self.apply_tensor_parallel(model, name_of)
        for layer in [each for each in model.modules() if self.fsdp and isinstance(each, GradientCheckpointingLayer)]:
            fully_shard(layer.to(self.device), mesh=self.mesh["data"])
        to_device(model, self.device)
        if self.fsdp:
            fully_shard(model, mesh=self.mesh["data"], reshard_after_forward=True)  # With both tied embeddings

    def apply_tensor_parallel(self, model: PreTrainedModel, name_of: NameOf) -> None:
        """By the model's plan. Of a LoRA layer, the matrix on the split side is split too (arXiv:2311.03285)."""
        check_heads(model.config, self.config.tensor_parallel_size)
        frozen = [name for name, weight in model.named_parameters() if not weight.requires_grad]
        for name, module in list(model.named_modules()):
            bare = (name_of(name) if name else None) or ""
            for pattern, style in model.config.base_model_tp_plan.items():
                if style not in ("colwise", "rowwise", "replicated_with_grad_allreduce"):
                    raise ValueError(f"tensor_parallel_size is not supported for {pattern}, which is split {style}.")
                suffix = {"colwise": ".lora_B.*", "rowwise": ".lora_A.*"}.get(style)
                if not suffix and fnmatch(bare, f"*.{pattern}"):
                    self.per_head.append(module)
                elif type(module) is torch.nn.Linear and any(
                    fnmatch(bare, f"*.{pattern}{end}") for end in ("", suffix)
                ):
                    split = ColwiseParallel() if style == "colwise" else RowwiseParallel()
                    parallelize_module(module, self.mesh["tensor"], split)
        for name in frozen:
            model.get_parameter(name).requires_grad_(False)

    def on_rank_zero(self, work: Callable[[], Any]) -> None:
        """Do `work` on rank 0, while the others wait."""
        if self.is_rank_zero:
            work()
        self.all_gather(None)

    def all_gather(self, value: Item) -> list[Item]:
        return [value] if self.is_single_process else gather_objects(value)

    def shard(self, items: list[Item]) -> list[Item]:
        size = len(items) // self.dp_size
        return items[self.dp_rank * size : (self.dp_rank + 1) * size]

    def all_gather_dp(self, value: Item) -> list[Item]:
        """One value for each data-parallel rank, from the first of its tensor-parallel group."""
        return self.all_gather(value)[:: self.config.tensor_parallel_size]

    def concat(self, items: list[Item]) -> list[Item]:
        return [item for shard in self.all_gather_dp(items) for item in shard]

    def concat_rows(self, values_BT: Tensor) -> Tensor:
        """The rows of every shard. Only this rank's have a gradient."""
        if self.dp_size == 1:
            return values_BT
        shards = [shard_BT.to(values_BT.device) for shard_BT in self.all_gather_dp(values_BT.detach().cpu())]
        shards[self.dp_rank] = values_BT
        return pad_sequence([row_T for shard_BT in shards for row_T in shard_BT], batch_first=True)

    def all_reduce_gradients(self, weights: list[Tensor]) -> None:
        for gradient in (local_shard(weight.grad) for weight in weights if weight.grad is not None):
            if self.fsdp:
                gradient.mul_(self.dp_size)  # FSDP has taken their mean.
            elif self.dp_size > 1:
                dist.all_reduce(gradient, group=self.mesh["data"].get_group())
        # Once each, though PEFT's wrapper of a module has the module's name too
        for weight in dict.fromkeys(weight for module in self.per_head for weight in module.parameters()):
            if weight.grad is not None:
                dist.all_reduce(local_shard(weight.grad), group=self.mesh["tensor"].get_group())

    @contextmanager
    def unsharded(self, model: PreTrainedModel) -> Iterator[None]:
        """All-gather the weights once for a rollout, so that no token waits for another rank."""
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


def local_shard(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def full_tensor(tensor: Tensor) -> Tensor:
    return tensor.detach().full_tensor() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def shard_like(weight: Tensor, value: Tensor) -> Tensor:
    return distribute_tensor(value, weight.device_mesh, weight.placements) if isinstance(weight, DTensor) else value


def clip_sharded_gradients(weights: list[Tensor], max_norm: float) -> float:
    """By the norm of the whole gradient, never of this rank's shard. Gives that norm."""
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    norm = torch.stack([full_tensor(gradient.square().sum()) for gradient in gradients]).sum().sqrt()
    for gradient in gradients:
        local_shard(gradient).mul_((max_norm / (norm + 1e-6)).clamp(max=1))
    return norm.item()


@contextmanager
def weights_set_to(model: PreTrainedModel, weights: dict[str, Tensor]) -> Iterator[None]:
    """In place, since FSDP all-gathers a layer from the shards that it holds."""
    live = {name: model.get_parameter(name).detach() for name in weights}
    before = {name: weight.clone() for name, weight in live.items()}
    try:
        for name, weight in live.items():
            weight.copy_(weights[name])
        yield
    finally:
        for name, weight in live.items():
            weight.copy_(before[name])
