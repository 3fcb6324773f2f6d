"""Plain PyTorch: a program is the function itself, so a debugger can step into it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from grpo_runtime.devices import device_name, free_bytes, open_device

from ..torch_private import has_forward_hooks, tree_map_only
from .base import Program, Repeat, repeated
from .capture import CAPTURES, Replayer
from .fingerprint import fingerprint
from .precompiling import extracts_graphs_only

KEPT_SHARE = 1 / 16  # Of free memory. A graph whose KV cache takes no more is kept for the next rollout.


class EagerBackend:
    name = "eager"
    has_interconnect = True

    def __init__(self, use_cpu: bool) -> None:
        self.on_compile: Callable[[str, str], None] = lambda program, cause: None
        self.device = open_device(use_cpu)
        self.hardware, self.device_name = self.device.type.upper(), device_name(self.device)
        self.takes_any_shape = self.hardware != "NEURON"  # Which compiles each operator for its shapes
        capture = CAPTURES.get(self.device.type)
        self.replayer = Replayer(capture, is_static=self.name != "eager") if capture else None

    def follow(self, model: torch.nn.Module) -> None:
        """Eager PyTorch always does."""

    def program(self, function: Program, donate: Sequence[int] = ()) -> Program:
        return function

    def probe_program(self, function: Program) -> Program:
        return self.program(function)

    @contextmanager
    def replaying(self, model: torch.nn.Module) -> Iterator[Repeat]:
        # A replay runs no Python, and so no hook: not a user's, nor FSDP2's or DTensor's.
        if self.replayer is None or (has_forward_hooks(model) and not self.replayer.is_static):
            yield repeated
            return
        addresses = [each.data_ptr() for each in (*model.parameters(), *model.buffers())]
        self.replayer.follow((fingerprint(model), addresses))
        try:
            yield self.replayer
        finally:
            self.replayer.drop_if_over(int(KEPT_SHARE * (self.free_bytes() or 0)))

    def forget_graph(self) -> None:
        if self.replayer:
            self.replayer.drop_if_over(0)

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
