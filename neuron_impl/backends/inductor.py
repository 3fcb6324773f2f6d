"""What inductor needs on a CPU."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..torch_private import compiled_by_inductor, inductor_cpp_compiler, inductor_tiling_wrapped
from .cpp_kernels import kernels_built_together
from .kernel_check import CheckedGraph
from .layer_graphs import written_inputs

COMPILES_ONLY = ContextVar("compiles_only", default=False)


def inductor_on_a_cpu(module: GraphModule, examples: list[Any], checks_kernels: bool) -> Callable[..., Any]:
    """A back end for `torch.compile`."""
    nothing = [None] * len(module.graph.find_nodes(op="output")[0].args[0])
    with safe_vectors(), kernels_built_together():
        # Its patterns take seconds to load, and are for attention and products that the programs call fused already.
        run = compiled_by_inductor(module, examples, {"pattern_matcher": False})
    run = CheckedGraph(run, module, written_inputs(module.graph)) if checks_kernels else run
    return lambda *tensors: nothing if COMPILES_ONLY.get() else run(*tensors)


def compile_ahead(function: Callable[..., Any], examples: Sequence[Tensor]) -> None:
    """Without running it, so that its kernels are built while the next graph is compiled."""
    token = COMPILES_ONLY.set(True)
    try:
        with torch.no_grad():
            function(*examples)
    finally:
        COMPILES_ONLY.reset(token)


def check_cpp_compiler() -> None:
    try:
        inductor_cpp_compiler()
    except RuntimeError as error:
        raise ValueError(
            "compiler='inductor' needs a C++ compiler on a CPU, and none works here. "
            "Install g++ or point CXX to one, or set backend='eager'."
        ) from error


def safe_vectors() -> AbstractContextManager[Any]:
    """Keeps a reduction scalar where older inductor would vectorise a loop that is not the one just outside it.

    It then stores a whole vector for the loop's tail: wrong values, and past the end of the buffer.
    """
    return nullcontext() if torch.__version__ >= "2.16" else inductor_tiling_wrapped(safe_tiling)


def safe_tiling(tiling: tuple[Any, ...], sizes: Any) -> tuple[Any, ...]:
    _, levels, *statistics = tiling  # Only newer releases return the last.
    kept, reduced = max(sizes, key=lambda each: len(each[1]))
    is_unsafe = reduced and levels and levels[0] < len(kept) - 1
    return ([], [], *statistics) if is_unsafe else tiling
