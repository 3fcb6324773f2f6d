"""Where the weights are. Here each rank holds them whole: on one device, or as plain replicas.

A piece is what this rank's programs see of a trainable weight, of its gradient, or of its optimizer state.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from zlib import crc32

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends import Backend
from ..param_names import NameOf
from .collectives import open_collectives
from .process_group import Ranks

Casts = dict[str, torch.dtype]  # For the weights that are still as their file stores them, by name


class Placement:
    def __init__(self, ranks: Ranks, backend: Backend, name_of: NameOf = lambda name: name) -> None:
        self.ranks, self.backend, self.name_of = ranks, backend, name_of
        self.collectives = open_collectives(backend, [list(range(ranks.count))])
        self.weights: list[Any] = []  # The trainable ones

    def place(self, model: Any, casts: Casts, keep_copy: bool = False) -> list[Tensor]:
        """Take `model` from the CPU to its devices. Gives a copy of the pieces, if one is to be kept."""
        on_host = [weight.detach() for weight in model.parameters() if weight.requires_grad and keep_copy]
        self.distribute(model, casts)
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        return self.first_copy(on_host) if keep_copy else []

    def agree_on(self, model: Any) -> None:
        """Rank 0's weights hold, if a script has drawn some without a seed."""
        if self.ranks.count > 1:
            tensors = [tensor.detach() for tensor in (*model.parameters(), *model.buffers())]
            sums = [crc32(tensor.flatten().contiguous().view(torch.uint8).numpy().data) for tensor in tensors]
            for tensor, *found in zip(tensors, *self.ranks.all_gather(sums), strict=True):
                if len(set(found)) > 1:
                    dist.broadcast(first := tensor.contiguous(), 0, self.ranks.group)
                    tensor.copy_(first)

    def distribute(self, model: Any, casts: Casts) -> None:
        move(model, lambda name, tensor: self.backend.upload(tensor.to(casts.get(name, tensor.dtype))))

    def pieces(self) -> list[Tensor]:
        return self.weights

    def whole_shape(self, weight: Tensor) -> torch.Size:
        return weight.shape

    def store(self, pieces: list[Tensor]) -> None:
        for weight, piece in zip(self.weights, pieces, strict=True):
            weight.data = piece

    def snapshot(self) -> list[Tensor]:
        """The pieces as they are now, whatever is stored later."""
        return list(map(kept_value, self.weights))

    @contextmanager
    def set_to(self, pieces: list[Tensor]) -> Iterator[None]:
        """Run another policy through the same graphs, with no second model."""
        own = self.snapshot()
        try:
            self.store(pieces)
            yield
        finally:
            self.store(own)

    def first_copy(self, on_host: list[Tensor]) -> list[Tensor]:
        return self.upload([whole.to(torch.float32, copy=True) for whole in on_host])

    def zeros(self) -> list[Tensor]:
        return [self.backend.zeros(piece.shape) for piece in self.pieces()]

    def upload(self, wholes: Iterable[Tensor]) -> list[Tensor]:
        """The pieces of a tensor on the host for each weight."""
        return [self.backend.upload(whole) for whole in wholes]

    def download(self, pieces: list[Tensor]) -> list[Tensor]:
        """The reverse. Every rank calls it, and only the first gets them."""
        return self.for_saving(pieces)

    def for_saving(self, tensors: list[Tensor]) -> list[Tensor]:
        """The same for any of the model's tensors."""
        return self.backend.download(tensors) if self.ranks.is_rank_zero else []

    def gradient_of(self, loss: Tensor) -> list[Tensor]:
        return list(torch.autograd.grad(loss, self.weights, materialize_grads=True))

    def summed(self, gradients: list[Tensor]) -> list[Tensor]:
        """Over the shares, once in each step. The frozen weights take no part."""
        return self.collectives.summed(gradients) if self.ranks.shares > 1 else gradients

    def show_gradients(self, gradients: list[Tensor], look: Callable[[], None]) -> list[Tensor]:
        """Let callbacks read and change them as `.grad`."""
        try:
            for weight, gradient in zip(self.weights, gradients, strict=True):
                weight.grad = self.as_weight(weight, gradient)
            look()
            return [self.as_piece(weight.grad) for weight in self.weights]
        finally:
            for weight in self.weights:
                weight.grad = None

    def as_weight(self, weight: Any, piece: Tensor) -> Tensor:
        return piece

    def as_piece(self, tensor: Tensor) -> Tensor:
        return tensor

    def norm(self, gradients: list[Tensor]) -> Tensor:
        return torch.stack([(gradient * gradient).sum() for gradient in gradients]).sum().sqrt()

    def like_weights(self, pieces: list[Tensor]) -> list[Tensor]:
        """For a program to say that these of its results are laid out as the weights are."""
        return pieces

    def spread(self, tensor: Tensor, heads_axis: int | None = None) -> Tensor:
        """For a program to say that the first axis of `tensor` is a batch."""
        return tensor

    def with_weights(self, function: Callable[[], Any]) -> Any:
        """Call `function`, which runs parts of the model without the model's own forward pass."""
        return function()

    def gathered(self) -> AbstractContextManager[None]:
        """Inside this, sampling moves no weights between devices."""
        return nullcontext()


def kept_value(weight: Tensor) -> Tensor:
    """It shares the weight's memory, and outlasts an assignment to `weight.data`."""
    # With functionalization off, as on Neuron, that assignment would change every alias. A clone copies nothing there.
    is_shared = weight.device.type == "xla" and not torch._is_functional_tensor(weight)
    return weight.detach().clone() if is_shared else weight.data


def move(model: torch.nn.Module, moved: Callable[[str, Tensor], Tensor], always: bool = False) -> None:
    """As `model.to(...)`, which between the CPU and XLA would untie the embeddings from the head."""
    done: dict[Tensor, Any] = {}
    for path, module in model.named_modules():
        stores: list[dict[str, Any]] = [module._parameters, module._buffers]
        for store in stores:
            for name, tensor in store.items():
                if tensor is None:
                    continue
                if tensor not in done:
                    copy = moved(f"{path}.{name}".lstrip("."), tensor.detach())
                    if (copy.device, copy.dtype) == (tensor.device, tensor.dtype) and not always:
                        copy = tensor
                    elif store is stores[0]:
                        copy = torch.nn.Parameter(copy, tensor.requires_grad)
                    done[tensor] = copy
                store[name] = done[tensor]
