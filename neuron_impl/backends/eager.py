"""Plain PyTorch: a program is the function itself, so a debugger can step into it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_runtime.devices import device_name, free_bytes, open_device

from ..torch_private import has_forward_hooks, tree_map_only
from .base import Program, T, repeated
from .capture import CAPTURES, replayed
from .precompiling import extracts_graphs_only


class EagerBackend:
    name = "eager"
    has_interconnect = True

    def __init__(self, use_cpu: bool) -> None:
        self.on_compile: Callable[[str, str], None] = lambda program, cause: None
        self.device = open_device(use_cpu)
        self.hardware, self.device_name = self.device.type.upper(), device_name(self.device)
        self.capture = CAPTURES.get(self.device.type)

    def follow(self, model: torch.nn.Module) -> None:
        """Eager PyTorch always does."""

    def program(self, function: Program, donate: Sequence[int] = ()) -> Program:
        return function

    def repeated(self, step: Callable[[T], T], carry: T, model: torch.nn.Module) -> Iterator[T]:
        # A replay runs no Python, and so no hook: not a user's, nor FSDP2's or DTensor's.
        if self.capture is None or has_forward_hooks(model):
            return repeated(step, carry)
        return replayed(step, carry, self.capture, is_static=False)

    def check_static(self, function: Callable[[], Any]) -> None:
        """Eager PyTorch runs anything."""

    def upload(self, tree: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), tree)

    def download(self, tree: Any) -> Any:
        if self.hardware == "NEURON" and extracts_graphs_only():  # Its results may hold anything.
            return tree_map_only(Tensor, lambda tensor: torch.zeros(tensor.shape, dtype=tensor.dtype), tree)
        return tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), tree)

    def zeros(self, shape: Sequence[int]) -> Tensor:
        return torch.zeros(shape, device=self.device)

    def free_bytes(self) -> int | None:
        return free_bytes(self.device)

    def wait(self) -> None:
        torch.get_device_module(self.device).synchronize()
