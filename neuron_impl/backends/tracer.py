"""Tracing a function, backward pass included, to a graph of ATen operators. Nothing is computed.

`make_fx` takes a millisecond for each operator, most of it to work out shapes. A model repeats its operators in every
layer, so here the shapes of each are worked out once.
"""

from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from ..torch_private import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    TensorWithoutData,
    TorchDispatchMode,
    as_if_compiling,
    is_mutating,
    out_of_place,
    tree_leaves,
    tree_map_only,
)
from .base import NotStaticError

aten = torch.ops.aten


class Spec(NamedTuple):
    """All that a tensor has but its data. A node keeps that of its value as `meta["val"]`."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Spec":
        return cls(tensor.shape, tensor.stride(), int(tensor.storage_offset()), tensor.dtype, tensor.device)

    def empty(self) -> Tensor:
        extent = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return torch.empty(self.offset + extent, dtype=self.dtype, device=self.device).as_strided(*self[:3])


class TracedTensor(TensorWithoutData):
    node: Node

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError("This tensor was kept from the tracing of a program, and has no data. Set backend='eager'.")

    def tolist(self) -> Any:
        return [self[index].tolist() for index in range(len(self))] if self.ndim else self.item()

    def numpy(self, *, force: bool = False) -> Any:
        raise refusal("it reads a tensor on the host")

    def __format__(self, form: str) -> str:
        return format(self.item(), form) if form else repr(self)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone()

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "data":  # No operator would tell the graph of it.
            raise refusal("it assigns to a tensor's .data")
        super().__setattr__(name, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedTensor(shape={list(self.shape)}, dtype={self.dtype})"


class Trace(NamedTuple):
    graph: Graph  # It takes the arguments, then the weights, and then the constants.
    constants: list[Tensor]


def traced(function: Callable[..., Any], arguments: Sequence[Tensor] = (), weights: Sequence[Tensor] = ()) -> Trace:
    """`function` takes the arguments, finds the weights by itself, and gives a list of tensors."""
    tracer = Tracer()
    given = [with_node(tracer.input_for(each)) for each in arguments]
    tracer.found = {id(each): (each, tracer.input_for(each)) for each in weights}
    with as_if_compiling(), tracer:
        outputs = function(*given) or ()
    tracer.graph.output([tracer.node_of(each) for each in outputs])
    return Trace(tracer.graph, tracer.constants)


def refusal(cause: str) -> NotStaticError:
    return NotStaticError(f"It has no static graph ({cause}). Set backend='eager' to train it.")


def with_node(node: Node) -> TracedTensor:
    tensor = TracedTensor(*node.meta["val"])
    tensor.node = node
    return tensor


class SameAs(NamedTuple):
    """The result of an operator that works in place."""

    argument: int  # Among its tensors


def is_number(result: Any) -> bool:
    return isinstance(result, Spec) and result.shape.numel() == 1 and result.device.type == "cpu"


class Tracer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph, self.constants, self.fake_mode = Graph(), list[Tensor](), FakeTensorMode()
        self.found: dict[int, tuple[Tensor, Node]] = {}  # Real tensors by id. Each is held, so that no id is reused.
        self.results: dict[Any, Any] = {}
        self.numbers: dict[Node, Tensor] = {}  # That the code has made of Python's own, and so may read

    def input_for(self, tensor: Tensor) -> Node:
        node = self.graph.placeholder(f"input_{len(self.graph.nodes)}")
        node.meta["val"] = Spec.of(tensor)
        return node

    def node_of(self, tensor: Tensor) -> Node:
        if isinstance(tensor, TracedTensor):
            if tensor.node.graph is not self.graph:
                raise refusal("it keeps a tensor from one call to the next")
            return tensor.node
        if id(tensor) not in self.found:
            self.found[id(tensor)] = tensor, self.input_for(tensor)
            self.constants.append(tensor)
        return self.found[id(tensor)][1]

    def call(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> Node:
        return self.graph.create_node("call_function", target, args, kwargs, name="value")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is aten.detach.default:  # Autograd's, which are a third of all calls
            return with_node(self.node_of(args[0]))
        if func.namespace == "profiler":
            return func(*args, **(kwargs or {}))
        if func is aten.lift_fresh.default:  # torch.tensor(...). It is copied, as the program may write to it.
            if args[0].numel() == 1 and args[0].is_cpu:
                self.numbers[self.node_of(args[0])] = args[0]
            func = aten.clone.default
        if torch.Tag.inplace_view in func.tags:
            return self.reshaped(func, args, kwargs)
        if is_mutating(func):  # What it writes to may be a view of a number.
            self.numbers.clear()
        call, tensors = (args, kwargs or {}), list[Tensor]()

        def described(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return type(value), value
            tensors.append(value)
            return Spec.of(value)

        key = func, map_aggregate(call, described)
        on_nodes = map_aggregate(call, lambda each: self.node_of(each) if isinstance(each, Tensor) else each)
        is_of_numbers = bool(tensors) and all(self.node_of(each) in self.numbers for each in tensors)
        if is_of_numbers and torch.Tag.data_dependent_output in func.tags:
            return self.computed(func, on_nodes)
        if key not in self.results:
            self.results[key] = self.results_of(func, call)
        if isinstance(results := self.results[key], bool | int | float):
            return results
        node = self.call(func, *on_nodes)
        if is_of_numbers and is_number(results) and torch.Tag.nondeterministic_seeded not in func.tags:
            self.numbers[node] = self.computed(func, on_nodes)
        return self.wrapped(results, node, tensors)

    def reshaped(self, func: Any, args: Any, kwargs: Any) -> Tensor:
        """The graph gets a new view, since other tensors may have the same node."""
        if not isinstance(tensor := args[0], TracedTensor):
            raise refusal(f"{func} changes the shape of a tensor that outlives the call")
        with self:
            view = out_of_place(func)(*args, **(kwargs or {}))
        tensor.node = view.node
        tensor.change_geometry(*Spec.of(view)[:3])
        return tensor

    def computed(self, func: Any, on_nodes: Any) -> Any:
        args, kwargs = map_arg(on_nodes, self.numbers.__getitem__)
        return func(*args, **kwargs)

    def results_of(self, func: Any, call: Any) -> Any:
        with self.fake_mode:
            args, kwargs = call = tree_map_only(Tensor, lambda each: Spec.of(each).empty(), call)
            fakes = [each for each in tree_leaves(call) if isinstance(each, Tensor)]
            shapes = [each.shape for each in fakes]
            try:
                results = func(*args, **kwargs)
            except DynamicOutputShapeException as error:
                raise refusal(f"{error.func} takes its shape from the data") from error
            except DataDependentOutputException as error:
                raise refusal("it reads a tensor on the host") from error
        places = {id(each): place for place, each in enumerate(fakes)}

        def result(tensor: Tensor) -> Spec | SameAs:
            is_written = is_mutating(func) and id(tensor) in places
            if is_written and tensor.shape != shapes[places[id(tensor)]]:
                raise refusal(f"{func} resizes its `out`")
            return SameAs(places[id(tensor)]) if is_written else Spec.of(tensor)

        return tree_map_only(Tensor, result, results)

    def wrapped(self, result: Any, node: Node, tensors: list[Tensor]) -> Any:
        if result is None:
            return None
        if isinstance(result, Spec):
            node.meta["val"] = result
            return with_node(node)
        if isinstance(result, SameAs):
            tensor = tensors[result.argument]
            node.meta["val"] = Spec.of(tensor)
            if isinstance(tensor, TracedTensor):
                tensor.node = node
            return tensor
        items = (each and self.wrapped(each, self.call(getitem, (node, n)), tensors) for n, each in enumerate(result))
        return type(result)(items)
