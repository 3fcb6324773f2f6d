"""Activation offloading: keeping activations in the host's memory between the forward and the backward pass."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from grpo_runtime.torch_private import is_view_of_parameter


@contextmanager
def offloading() -> Iterator[None]:
    """Each saved tensor gets a copy of its own, so a view can never come back with another view's layout."""

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device]:
        # A linear layer saves a transposed view of its weight.
        is_weight = isinstance(tensor, torch.nn.Parameter) or is_view_of_parameter(tensor)
        return tensor.detach() if is_weight else tensor.detach().to("cpu", copy=True), tensor.device

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed[0].to(packed[1])):
        yield
