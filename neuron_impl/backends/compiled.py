"""torch.compile. A program is traced to one graph of ATen operators, backward pass included, and that is compiled.

Dynamo never sees the model's Python or the autograd call, so there is nothing for it to break the graph on.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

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
from .traced import Signature, Tracing

MAX_SHARED_GRAPHS = 64  # A run has about a dozen.


class CompileBackend(Tracing, EagerBackend):
    name = "compile"

    def __init__(self, use_cpu: bool, compiler: str) -> None:
        Tracing.__init__(self)
        EagerBackend.__init__(self, use_cpu)
        self.takes_any_shape = False
        # Inductor, the default, has no code for that device.
        self.compiler = compiler = "neuron" if (compiler, self.hardware) == ("inductor", "NEURON") else compiler
        check_compiler(compiler, on_cpu=self.hardware == "CPU")
        self.compiling: Callable[[], AbstractContextManager[Any]] = nullcontext
        if (compiler, self.hardware) == ("inductor", "CPU"):
            self.compiling = safe_vectors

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
        kinds = tuple((type(each), each.shape, each.dtype, each.requires_grad) for each in (*constants, *live))
        key = GraphKey(graph.code, kinds, self.backend.device, graph)
        return compiled_once(key, self.backend.compiler), constants, structures[0]


@dataclass(frozen=True)
class GraphKey:
    code: str
    inputs: Hashable
    device: torch.device
    graph: GraphModule = field(compare=False)


@lru_cache(MAX_SHARED_GRAPHS)
def compiled_once(key: GraphKey, compiler: str) -> Callable[..., Any]:
    """A second trainer in one process compiles nothing anew. A program keeps its graphs, whatever is evicted here."""
    return torch.compile(key.graph.forward, backend=compiler, dynamic=False, fullgraph=True)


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
            node.replace_all_uses_with(graph.placeholder(f"constant_{len(constants)}"))
        graph.erase_node(node)
    graph.set_codegen(torch.fx.graph.CodeGen())
    module.recompile()
    return constants
