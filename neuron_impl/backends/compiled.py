"""torch.compile. A program is traced to one graph of ATen operators, backward pass included, and compiled by layer.

Dynamo never sees the model's Python or the autograd call, so there is nothing for it to break the graph on.
"""

import gc
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..layers import layers_of_weights
from ..torch_private import TreeSpec, is_known_compiler, tree_flatten, tree_unflatten
from .base import Program
from .cpp_kernels import toolchain
from .eager import EagerBackend
from .inductor import check_cpp_compiler, compile_ahead, inductor_on_a_cpu
from .layer_graphs import Piece, by_layer, inputs_of
from .traced import Signature, Tracing
from .tracer import traced

MAX_SHARED_GRAPHS = 128  # A run has a few dozen.
# Of a program's work. Inductor takes seconds for any graph, and less than this runs about as fast without it.
LEAST_SHARE_COMPILED = 0.05


class CompileBackend(Tracing, EagerBackend):
    name = "compile"

    def __init__(self, use_cpu: bool, compiler: str, checks_kernels: bool = False) -> None:
        Tracing.__init__(self)
        EagerBackend.__init__(self, use_cpu)
        self.takes_any_shape = False
        self.layers: list[int] = []  # Of each weight
        # Inductor, the default, has no code for that device.
        self.compiler = compiler = "neuron" if (compiler, self.hardware) == ("inductor", "NEURON") else compiler
        check_compiler(compiler, on_cpu=self.hardware == "CPU")
        self.least_share = LEAST_SHARE_COMPILED if compiler == "inductor" else 0
        self.builds_cpp = (compiler, self.hardware) == ("inductor", "CPU")
        self.checks_kernels = checks_kernels and self.builds_cpp
        if self.builds_cpp:
            toolchain()

    def follow(self, model: torch.nn.Module) -> None:
        super().follow(model)
        self.layers = layers_of_weights(model, self.weights)

    def program(self, function: Program, donate: Sequence[int] = ()) -> Program:
        return CompiledProgram(function, self, self.compiled)

    def probe_program(self, function: Program) -> Program:
        """Where the run's own kernels are checked, the probe's need not be compiled."""
        return CompiledProgram(function, self, uncompiled if self.checks_kernels else self.compiled)

    def check_static(self, function: Callable[[], Any]) -> None:
        traced(function)

    def compiled(self, given: Mapping[Node, Tensor], piece: Piece, outputs: tuple[int, ...]) -> Callable[..., Any]:
        """`given` has the inputs of the whole program."""
        kinds = tuple((type(given[each]), given[each].requires_grad) for each in piece.inputs if each in given)
        if not (place := place_for((piece.form, outputs, kinds), self.compiler, self.checks_kernels)):
            on_a_cpu = partial(inductor_on_a_cpu, checks_kernels=self.checks_kernels)
            compiler = on_a_cpu if self.builds_cpp else self.compiler
            function = torch.compile(piece.function(outputs), backend=compiler, dynamic=False, fullgraph=True)
            if self.builds_cpp:
                compile_ahead(function, [given[n] if n in given else n.meta["val"].empty() for n in piece.inputs])
            place.append(function)
        return place[0]


def uncompiled(given: Mapping[Node, Tensor], piece: Piece, outputs: tuple[int, ...]) -> Callable[..., Any]:
    return piece.function(outputs)


def check_compiler(name: str, on_cpu: bool) -> None:
    if not is_known_compiler(name):
        known = ", ".join(["aot_eager", *torch.compiler.list_backends()])
        raise ValueError(f"compiler={name!r} is not known to torch.compile. It has {known}.")
    if name == "inductor" and on_cpu:
        check_cpp_compiler()


class CompiledProgram:
    def __init__(self, function: Program, backend: CompileBackend, compiled: Callable[..., Any]) -> None:
        self.function, self.backend, self.compiled = function, backend, compiled
        self.graphs: dict[Signature, tuple[Callable[..., Any], list[Tensor], TreeSpec]] = {}

    def __call__(self, *args: Any) -> Any:
        tensors, structure = tree_flatten(args)
        tensors = [tensor.contiguous() for tensor in tensors]  # Other strides would be another graph.
        signature = self.backend.signature(self.function, tensors)
        if signature not in self.graphs:
            self.backend.announce(signature)
            with without_garbage_collection():
                self.graphs[signature] = self.compile(tensors, structure)
        compiled, constants, outputs = self.graphs[signature]
        with torch.no_grad():
            return tree_unflatten(compiled(*tensors, *self.backend.weights, *constants), outputs)

    def compile(self, tensors: list[Tensor], structure: TreeSpec) -> tuple[Callable[..., Any], list[Tensor], TreeSpec]:
        structures = []

        def flat(*given: Tensor) -> list[Tensor]:
            outputs, found = tree_flatten(self.function(*tree_unflatten(given, structure)))
            structures.append(found)
            return [output.contiguous() for output in outputs]

        backend = self.backend
        graph, constants = traced(flat, tensors, backend.weights)
        given = dict(zip(inputs_of(graph), (*tensors, *backend.weights, *constants), strict=True))
        layer_of = dict(zip(list(given)[len(tensors) :], backend.layers, strict=False))
        return by_layer(graph, layer_of, partial(self.compiled, given), backend.least_share), constants, structures[0]


@lru_cache(MAX_SHARED_GRAPHS)
def place_for(graph: Hashable, compiler: str, is_checked: bool) -> list[Callable[..., Any]]:
    """A second trainer in one process compiles nothing anew. A program keeps its graphs, whatever is evicted here."""
    return []


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Tracing makes a million objects that all stay, and Python would search them over and over."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
