"""A back end that traces XLA graphs and runs none. Its tensors have no memory, and they read as zeros."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch_xla.core.xla_builder import create_placeholder_tensor

from ..topology import Topology
from ..torch_private import tree_flatten, tree_leaves, tree_map_only, tree_unflatten
from . import xla_private
from .base import Program
from .xla import XlaBackend, traced_outputs


class ShapesOnlyBackend(XlaBackend):
    def __init__(self) -> None:
        super().__init__(use_cpu=True, topology=Topology())
        self.has_interconnect = True
        self.graphs: list[tuple[str, str, bytes]] = []  # The program, and its HLO as text and as a protocol buffer

    def program(self, function: Program, donate: Sequence[int] = ()) -> Program:
        results: dict[Any, Any] = {}

        def call(*args: Any) -> Any:
            signature = self.signature(function, tree_leaves(args))
            if signature not in results:
                outputs, structure = tree_flatten(traced_outputs(function, args))
                self.graphs.append((signature.name, *xla_private.hlo_of(outputs)))
                results[signature] = tree_unflatten(self.upload(outputs), structure)
            return self.upload(results[signature])

        return call

    def upload(self, tree: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: create_placeholder_tensor(tensor.shape, tensor.dtype), tree)

    def download(self, tree: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: torch.zeros((), dtype=tensor.dtype).expand(tensor.shape), tree)

    def zeros(self, shape: Sequence[int]) -> Tensor:
        return create_placeholder_tensor(shape, torch.float32)
