"""PyTorch's private API."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# The attributes under which the two wrappers below keep the wrapped module, and so add to each parameter's name
WRAPPER_ATTRIBUTES = ("_checkpoint_wrapped_module", "_orig_mod")


def with_checkpoint_wrapper(layer: nn.Module) -> nn.Module:
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return checkpoint_wrapper(layer)


def with_compile_wrapper(layer: nn.Module) -> nn.Module:
    """`disable` gives the wrapper of torch.compile, and compiles nothing."""
    return torch.compiler.disable(layer)


def is_parameter_or_view(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)


def is_functionalized(tensor: Tensor) -> bool:
    return torch._is_functional_tensor(tensor)


def dynamo_graph_count() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]


def dynamo_graph_breaks() -> list[str]:
    from torch._dynamo.utils import counters

    return sorted(counters["graph_break"])


def allocation_changes(profiler: Any) -> list[int]:
    """The bytes of each allocation, and negative of each release, in order."""
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
