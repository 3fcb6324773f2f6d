"""Plain PyTorch: a program is the function itself, so a debugger can step into it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .base import Program


class EagerBackend:
    name = "eager"

    def __init__(self, use_cpu: bool) -> None:
        self.hardware = "CUDA" if torch.cuda.is_available() and not use_cpu else "CPU"
        self.device = torch.device(self.hardware.lower())

    def follow(self, model: torch.nn.Module) -> None:
        """Eager PyTorch always does."""

    def program(self, function: Program, donate: Sequence[int] = ()) -> Program:
        return function

    def check_static(self, function: Callable[[], Any]) -> None:
        """Eager PyTorch runs anything."""

    def upload(self, nest: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device), nest)

    def download(self, nest: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), nest)
