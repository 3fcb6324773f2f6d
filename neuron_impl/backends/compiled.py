"""torch.compile. A program is traced to one graph of ATen operators, backward pass included, and compiled by layer.

Dynamo never sees the model's Python or the autograd call, so there is nothing for it to break the graph on.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from ..layers import layers_of_weights
from ..torch_private import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    TreeSpec,
    as_if_compiling,
    is_known_compiler,
    tree_flatten,
    tree_unflatten,
)
from .base import NotStaticError, Program
from .eager import EagerBackend
from .inductor import check_cpp_compiler, safe_vectors
from .layer_graphs import Piece, by_layer, inputs_of
from .traced import Signature, Tracing

MAX_SHARED_GRAPHS = 128  # A run has a few dozen.


class CompileBackend(Tracing, EagerBackend):
    name = "compile"

    def __init__(self, use_cpu: bool, compiler: str) -> None:
        Tracing.__init__(self)
        EagerBackend.__init__(self, use_cpu)
        self.takes_any_shape = False
        self.layers: list[int] = []  # Of each weight
        # Inductor, the default, has no code for that device.
        self.compiler = compiler = "neuron" if (compiler, self.hardware) == ("inductor", "NEURON") else compiler
        check_compiler(compiler, on_cpu=self.hardware == "CPU")
        self.compiling: Callable[[], AbstractContextManager[Any]] = nullcontext
        if (compiler, self.hardware) == ("inductor", "CPU"):
            self.compiling = safe_vectors

    def follow(self, model: torch.nn.Module) -> None:
        super().follow(model)
        self.layers = layers_of_weights(model, self.weights)

    def program(self, function: Program, donate: Sequence[int] = ()) -> Program:
        return CompiledProgram(function, self)

    def check_static(self, function: Callable[[], Any]) -> None:
        traced(function)


def check_compiler(name: str, on_cpu: bool) -> None:
    if not is_known_compiler(name):
        known = ", ".join(["aot_eager", *torch.compiler.list_backends()])
        raise ValueError(f"compiler={name!r} is not known to torch.compile. It has {known}.")
    if name == "inductor" and on_cpu:
        check_cpp_compiler()


class CompiledProgram:
    def __init__(self, function: Program, backend: CompileBackend) -> None:
        self.function, self.backend = function, backend
        self.graphs: dict[Signature, tuple[Callable[..., Any], list[Tensor], TreeSpec]] = {}

    def __call__(self, *args: Any) -> Any:
        tensors, structure = tree_flatten(args)
        tensors = [tensor.contiguous() for tensor in tensors]  # Other strides would be another graph.
        signature = self.backend.signature(self.function, tensors)
        if signature not in self.graphs:
            self.backend.announce(signature)
            self.graphs[signature] = self.compile(tensors, structure)
        compiled, constants, outputs = self.graphs[signature]
        with torch.no_grad(), self.backend.compiling():
            return tree_unflatten(compiled(*constants, *tensors, *self.backend.weights), outputs)

    def compile(self, tensors: list[Tensor], structure: TreeSpec) -> tuple[Callable[..., Any], list[Tensor], TreeSpec]:
        structures = []

        def flat(*live: Tensor) -> list[Tensor]:
            """The model finds its weights by itself, and the tracer knows them for the inputs that they are."""
            outputs, found = tree_flatten(self.function(*tree_unflatten(live[: len(tensors)], structure)))
            structures.append(found)
            return [output.contiguous() for output in outputs]

        live = [*map(Tensor.detach, tensors), *self.backend.weights]  # A tensor that is given twice stays two inputs.
        graph = traced(flat, *live)
        constants = lift_constants(graph)
        given = dict(zip(inputs_of(graph.graph), (*constants, *live), strict=True))

        def compiled(piece: Piece) -> Callable[..., Any]:
            kinds = tuple((type(given[each]), given[each].requires_grad) for each in piece.inputs if each in given)
            key = GraphKey(piece.code, (piece.kinds, kinds), self.backend.device, piece.graph)
            return compiled_once(key, self.backend.compiler)

        layer_of = dict(zip(list(given)[len(constants) + len(tensors) :], self.backend.layers, strict=True))
        return by_layer(graph.graph, layer_of, compiled).forward, constants, structures[0]


@dataclass(frozen=True)
class GraphKey:
    code: str
    inputs: Hashable
    device: torch.device
    graph: Graph = field(compare=False)


@lru_cache(MAX_SHARED_GRAPHS)
def compiled_once(key: GraphKey, compiler: str) -> Callable[..., Any]:
    """A second trainer in one process compiles nothing anew. A program keeps its graphs, whatever is evicted here."""
    return torch.compile(
        GraphModule(torch.nn.Module(), key.graph).forward, backend=compiler, dynamic=False, fullgraph=True
    )


def traced(function: Callable[..., Any], *tensors: Tensor) -> GraphModule:
    """Nothing is computed: every result is a fake tensor, which has a shape and takes no memory."""
    try:
        with as_if_compiling(), FakeTensorMode(allow_non_fake_inputs=True):
            return make_fx(function)(*tensors)
    except DynamicOutputShapeException as error:
        raise refusal(f"{error.func} takes its shape from the data") from error
    except RuntimeError as error:
        if isinstance(error, DataDependentOutputException) or "get value out of a tracing tensor" in str(error):
            raise refusal("it reads a tensor on the host") from error
        raise


def refusal(cause: str) -> NotStaticError:
    return NotStaticError(f"It has no static graph ({cause}). Set backend='eager' to train it.")


def lift_constants(module: GraphModule) -> list[Tensor]:
    """Make them the graph's first inputs, so that its text says all that it does."""
    graph, constants = module.graph, []
    for node in list(graph.nodes):
        if node.target is torch.ops.aten.detach.default:  # Autograd's leftovers, which are a third of the graph
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)
    graph.eliminate_dead_code()
    first = next(iter(graph.nodes))
    for node in graph.find_nodes(op="get_attr"):
        constants.append(getattr(module, node.target))
        with graph.inserting_before(first):
            node.replace_all_uses_with(graph.placeholder(f"constant_{len(constants)}"), propagate_meta=True)
        graph.erase_node(node)
    return constants
