"""Plain PyTorch: a program is the function itself, so a debugger can step into it."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..torch_private import tree_map_only
from .base import Program


class EagerBackend:
    name = "eager"
    has_interconnect = True

    def __init__(self, use_cpu: bool) -> None:
        self.on_compile: Callable[[str, str], None] = lambda program, cause: None
        self.hardware = "CUDA" if torch.cuda.is_available() and not use_cpu else "CPU"
        self.device = torch.device(self.hardware.lower())
        if self.hardware == "CUDA" and "LOCAL_RANK" in os.environ:
            self.device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(self.device)

    def follow(self, model: torch.nn.Module) -> None:
        """Eager PyTorch always does."""

    def program(self, function: Program, donate: Sequence[int] = ()) -> Program:
        return function

    def check_static(self, function: Callable[[], Any]) -> None:
        """Eager PyTorch runs anything."""

    def upload(self, tree: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), tree)

    def download(self, tree: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), tree)

    def zeros(self, shape: Sequence[int]) -> Tensor:
        return torch.zeros(shape, device=self.device)

    def wait(self) -> None:
        if self.hardware == "CUDA":
            torch.cuda.synchronize()
