"""Cutting a traced graph at the model's layers, so that one layer is compiled and serves for all that are like it."""

import operator
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from ..layers import LEAST_REPEATS
from ..torch_private import shares_memory, tree_leaves, written_arguments


@dataclass(frozen=True)
class Piece:
    """Two are equal if one compiled graph serves both."""

    code: str
    kinds: Hashable  # Of the inputs
    graph: Graph = field(compare=False)
    inputs: list[Node] = field(compare=False)  # These three are nodes of the whole graph.
    nodes: list[Node] = field(compare=False)
    outputs: list[Node] = field(compare=False)


def by_layer(
    graph: Graph, layer_of: Mapping[Node, int], compiled: Callable[[Piece], Callable[..., Any]]
) -> GraphModule:
    """Does what `graph` does, with a call for each piece. `layer_of` has the inputs that are weights."""
    whole, values = Graph(), dict[Node, Node]()
    for index, node in enumerate(inputs_of(graph)):
        values[node] = whole.placeholder(f"input_{index}")
    for piece in pieces_of(graph, layer_of):
        results = whole.call_function(named(compiled(piece)), tuple(values[each] for each in piece.inputs))
        for index, node in enumerate(piece.outputs):
            values[node] = whole.call_function(operator.getitem, (results, index))
    whole.output([copied(whole, values, node) for node in tree_leaves(graph.find_nodes(op="output")[0].args)])
    return GraphModule(torch.nn.Module(), whole)


def inputs_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def named(function: Callable[..., Any]) -> Callable[..., Any]:
    def piece(*tensors: Tensor) -> Any:
        return function(*tensors)

    return piece


def pieces_of(graph: Graph, layer_of: Mapping[Node, int]) -> list[Piece]:
    """Neighbours that are not repeated stay one piece, so a shallow model is not cut at all."""
    pieces = list(map(piece_of, cut(graph, layer_of)))
    counts, joined = Counter(pieces), list[Piece]()
    for is_repeated, neighbours in groupby(pieces, lambda piece: counts[piece] >= LEAST_REPEATS):
        run = list(neighbours)
        joined += run if is_repeated else [piece_of([node for piece in run for node in piece.nodes])]
    return joined


def is_view(node: Node) -> bool:
    """One that can be made again at any later time. It cannot if its base changes shape in place."""
    if not (getattr(node.target, "is_view", False) and isinstance(node.meta.get("val"), Tensor)):
        return False
    return not any(torch.Tag.inplace_view in getattr(each.target, "tags", ()) for each in node.all_input_nodes[0].users)


def viewed(node: Node) -> Node:
    """The node that a chain of views begins with."""
    return viewed(node.all_input_nodes[0]) if is_view(node) else node


def storage_of(node: Node) -> Node:
    """The first node that may have the same memory."""
    if shares_memory(node.target) or node.target is operator.getitem:
        return storage_of(node.all_input_nodes[0])
    return next(map(storage_of, written_arguments(node)), node)


def cut(graph: Graph, layer_of: Mapping[Node, int]) -> Iterable[list[Node]]:
    """A part begins wherever another layer's weights are read. Views belong to none, and are made again where used."""
    nodes = [node for node in graph.nodes if node.op == "call_function" and not is_view(node)]
    sources = {node: [viewed(each) for each in node.all_input_nodes] for node in nodes}
    layers = {node: next((layer_of[each] for each in sources[node] if each in layer_of), None) for node in nodes}
    stays = {node for node in nodes if layers[node] is not None or node.is_impure()}
    for node in reversed(nodes):
        if node in stays:
            stays.update(sources[node])

    parts, part_of, last_written = defaultdict[int, list[Node]](list), dict[Node, int](), dict[Node, int]()
    latest, layer = 0, None
    for node in nodes:
        if layers[node] not in (None, layer):
            latest, layer = latest + 1, layers[node]
        # What no weight waits for, such as the sum of a layer's gradient, goes to the first part that can compute it.
        ready = (max(part_of.get(each, 0), last_written.get(storage_of(each), 0)) for each in sources[node])
        part_of[node] = latest if node in stays else max(ready, default=0)
        parts[part_of[node]].append(node)
        last_written |= {storage_of(each): latest for each in written_arguments(node)}
    return (parts[number] for number in sorted(parts))


def copied(graph: Graph, values: dict[Node, Node], node: Node) -> Node:
    """The value of `node` in `graph`, under a name that tells nothing of its place in its own."""
    if node not in values:
        arguments = map_arg((node.args, node.kwargs), partial(copied, graph, values))
        values[node] = graph.create_node("call_function", node.target, *arguments)
    return values[node]


def piece_of(nodes: list[Node]) -> Piece:
    members = set(nodes)

    @cache
    def is_used_outside(node: Node) -> bool:
        return any(is_used_outside(user) if is_view(user) else user not in members for user in node.users)

    sources = (viewed(each) for node in nodes for each in node.all_input_nodes)
    inputs, outputs = (
        [each for each in dict.fromkeys(sources) if each not in members],
        [*filter(is_used_outside, nodes)],
    )
    graph = Graph()
    values = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in nodes:
        copied(graph, values, node)
    graph.output([values[node] for node in outputs])
    examples = tree_leaves([node.meta["val"] for node in inputs])
    kinds = tuple((each.shape, each.stride(), each.dtype) for each in examples if isinstance(each, Tensor))
    return Piece(graph.python_code("self").src, kinds, graph, inputs, nodes, outputs)
