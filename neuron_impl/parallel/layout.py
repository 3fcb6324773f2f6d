"""Where the weights are. Here each rank holds the full tensors: on one device, or as data-parallel replicas.

A shard is what this rank's programs see of a trainable weight, of its gradient, or of its optimizer state.
Subclasses make it less than the full tensor.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, cast
from zlib import crc32

import torch
import torch.distributed as dist
from torch import Tensor

from grpo_runtime.pretrained import weights_unused_by_text

from ..backends import Backend
from ..layers import layers_of_weights
from ..param_names import NameOf
from ..torch_private import buffers_of, gradient_hooks_of, is_functionalized, parameters_of
from .collectives import open_collectives
from .process_group import Ranks

Casts = dict[str, torch.dtype]  # For the weights that are still as their file stores them, by name


class Placement:
    def __init__(self, ranks: Ranks, backend: Backend, name_of: NameOf = lambda name: name) -> None:
        self.ranks, self.backend, self.name_of = ranks, backend, name_of
        self.topology = ranks.topology
        self.devices_per_row = self.topology.data_size // ranks.dp_size  # Above 1 under SPMD, which shards a row
        self.collectives = open_collectives(backend, [list(range(ranks.world_size))])
        self.weights: list[Tensor] = []  # The trainable ones
        self.layers: list[int] = []  # Of each
        self.unused_by_text: set[Tensor] = set()

    def place(self, model: Any, casts: Casts, keep_copy: bool = False) -> list[Tensor]:
        """Take `model` from the CPU to its devices. Gives a copy of the shards, if one is to be kept."""
        on_host = [weight.detach() for weight in model.parameters() if weight.requires_grad and keep_copy]
        self.distribute(model, casts)
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.layers = layers_of_weights(model, self.weights)
        self.unused_by_text = weights_unused_by_text(model)
        return self.initial_copy(on_host) if keep_copy else []

    def broadcast_from_rank_zero(self, model: Any) -> None:
        """Rank 0's weights hold, if a script has drawn some without a seed."""
        if self.ranks.world_size > 1:
            tensors = [
                tensor.detach() for tensor in (*model.parameters(), *model.buffers()) if not is_quantized(tensor)
            ]
            sums = [crc32(tensor.flatten().contiguous().view(torch.uint8).numpy().data) for tensor in tensors]
            for tensor, *found in zip(tensors, *self.ranks.all_gather(sums), strict=True):
                if len(set(found)) > 1:
                    dist.broadcast(first := tensor.contiguous(), 0, self.ranks.group)
                    tensor.copy_(first)

    def distribute(self, model: Any, casts: Casts) -> None:
        move(model, lambda name, tensor: self.backend.upload(tensor.to(casts.get(name, tensor.dtype))))
        for module in model.modules():
            if any(
                is_quantized(each) and each.device != self.backend.device for each in module.parameters(recurse=False)
            ):
                module.to(self.backend.device)

    def shards(self) -> list[Tensor]:
        return self.weights

    def full_shape(self, weight: Tensor) -> torch.Size:
        return weight.shape

    def store(self, shards: list[Tensor]) -> None:
        for weight, shard in zip(self.weights, shards, strict=True):
            weight.data = shard

    def snapshot(self) -> list[Tensor]:
        """The shards as they are now, whatever is stored later."""
        return list(map(kept_value, self.weights))

    @contextmanager
    def swapped_in(self, shards: list[Tensor]) -> Iterator[None]:
        """Run another policy through the same graphs, with no second model."""
        current = self.snapshot()
        try:
            self.store(shards)
            yield
        finally:
            self.store(current)

    def initial_copy(self, on_host: list[Tensor]) -> list[Tensor]:
        return self.shards_from_host([full.to(torch.float32, copy=True) for full in on_host])

    def zeros(self) -> list[Tensor]:
        return [self.backend.zeros(shard.shape) for shard in self.shards()]

    def shards_from_host(self, full_tensors: Iterable[Tensor]) -> list[Tensor]:
        """From a full tensor on the host for each weight, to this rank's shards."""
        return [self.backend.upload(full) for full in full_tensors]

    def gather_to_host(self, shards: list[Tensor]) -> list[Tensor]:
        """The reverse. Every rank calls it, and only rank 0 gets them."""
        return self.gather_for_saving(shards)

    def gather_for_saving(self, tensors: list[Tensor]) -> list[Tensor]:
        """The same for any of the model's tensors."""
        return self.backend.download(tensors) if self.ranks.is_rank_zero else []

    def gradient_of(self, loss: Tensor) -> list[Tensor]:
        return list(torch.autograd.grad(loss, self.weights, materialize_grads=True))

    def all_reduce_gradients(self, gradients: list[Tensor]) -> list[Tensor]:
        """Over the data-parallel ranks, once in each step. The frozen weights take no part."""
        return self.collectives.all_reduce(gradients) if self.ranks.dp_size > 1 else gradients

    def expose_gradients(self, gradients: list[Tensor], callback: Callable[[], None]) -> list[Tensor]:
        """Let callbacks read and change them as `.grad`."""
        try:
            for weight, gradient in zip(self.weights, gradients, strict=True):
                weight.grad = self.from_local(weight, gradient)
            callback()
            return [self.to_local(cast(Tensor, weight.grad)) for weight in self.weights]
        finally:
            for weight in self.weights:
                weight.grad = None

    def from_local(self, weight: Tensor, shard: Tensor) -> Tensor:
        return shard

    def to_local(self, tensor: Tensor) -> Tensor:
        return tensor

    def norm(self, gradients: list[Tensor]) -> Tensor:
        return torch.stack([(gradient * gradient).sum() for gradient in gradients]).sum().sqrt()

    def sharded_like_weights(self, shards: list[Tensor]) -> list[Tensor]:
        """For a program to say that these of its results are laid out as the weights are."""
        return shards

    def shard_batch(self, tensor: Tensor, heads_axis: int | None = None) -> Tensor:
        """For a program to say that the first axis of `tensor` is a batch."""
        return tensor

    def merge_batch_and_heads(self, cache_BgCd: Tensor) -> Tensor:
        """With the two as one axis, XLA writes a token into a KV cache without copying it."""
        return cache_BgCd.flatten(0, 1)

    def with_weights(self, function: Callable[[], Any]) -> Any:
        """Call `function`, which runs parts of the model without its forward pass."""
        return function()

    def gathered(self) -> AbstractContextManager[None]:
        """Inside this, sampling moves no weights between devices."""
        return nullcontext()


def kept_value(weight: Tensor) -> Tensor:
    """It shares the weight's memory, and outlasts an assignment to `weight.data`."""
    # With functionalization off, as on Neuron, that assignment would change every alias. A clone copies nothing there.
    is_shared = weight.device.type == "xla" and not is_functionalized(weight)
    return weight.detach().clone() if is_shared else weight.data


def is_quantized(tensor: Tensor) -> bool:
    """Such a weight holds its scales as attributes, so only bitsandbytes can move it."""
    return type(tensor).__module__.startswith("bitsandbytes.")


def move(model: torch.nn.Module, moved: Callable[[str, Tensor], Tensor], always: bool = False) -> None:
    """As `model.to(...)`, which between the CPU and XLA or neuron would untie the embeddings from the head."""
    done: dict[Tensor, Any] = {}
    for path, module in model.named_modules():
        stores = parameters_of(module), buffers_of(module)
        for store in stores:
            for name, tensor in store.items():
                if tensor is None or is_quantized(tensor):
                    continue
                if tensor not in done:
                    copy = moved(f"{path}.{name}".lstrip("."), tensor.detach())
                    if (copy.device, copy.dtype) == (tensor.device, tensor.dtype) and not always:
                        copy = tensor
                    elif store is stores[0]:
                        copy = torch.nn.Parameter(copy, tensor.requires_grad)
                        for hook in gradient_hooks_of(tensor):
                            copy.register_hook(hook)
                    done[tensor] = copy
                store[name] = done[tensor]
