"""What the back ends that trace share: which graph a call needs, and why it needs a new one."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .base import Program
from .fingerprint import fingerprint


class Signature(NamedTuple):
    function: Program
    model_version: int
    inputs: tuple[tuple[torch.Size, torch.dtype], ...]
    layouts: tuple[str, ...]

    @property
    def name(self) -> str:
        function = self.function.func if isinstance(self.function, partial) else self.function
        return getattr(function, "__qualname__", type(function).__name__)

    def change_since(self, earlier: "Signature") -> str:
        if self.function is not earlier.function:
            return "a sampling filter or the form of the objective has changed"
        if self.model_version != earlier.model_version:
            return "the model's modules have changed, as they do when an adapter is switched or a hook is added"
        for (shape, _), (before, _) in zip(self.inputs, earlier.inputs, strict=False):
            if shape != before:
                return f"an input has the shape {list(shape)} for {list(before)}, as in another bucket of prompts"
        return "an input has another type or layout"


class Tracing:
    def __init__(self) -> None:
        self.weights: list[Tensor] = []
        self.model_version = 0
        self.model_versions: dict[Hashable, int] = {}
        self.latest: dict[str, Signature] = {}
        self.on_compile: Callable[[str, str], None] = lambda program, cause: None

    def follow(self, model: torch.nn.Module) -> None:
        self.weights = [*model.parameters(), *model.buffers()]
        self.model_version = self.model_versions.setdefault(fingerprint(model), len(self.model_versions))

    def signature(self, function: Program, tensors: list[Tensor], layouts: tuple[str, ...] = ()) -> Signature:
        return Signature(function, self.model_version, tuple((each.shape, each.dtype) for each in tensors), layouts)

    def announce(self, signature: Signature) -> None:
        name = signature.name
        earlier, self.latest[name] = self.latest.get(name), signature
        self.on_compile(name, signature.change_since(earlier) if earlier else "")
