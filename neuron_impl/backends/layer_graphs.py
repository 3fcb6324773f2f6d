"""Cutting a traced graph at the model's layers, so that one layer is compiled and serves for all that are like it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cache, partial
from itertools import groupby
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.node import map_aggregate

from ..layers import LEAST_REPEATS, OUTSIDE
from ..torch_private import shares_memory, written_arguments
from .tracer import Spec

Views = Mapping[Node, Node]  # From each view to the node that its chain of views begins with


class Piece:
    """Some nodes of the whole graph. Views belong to no piece, and are made again in each that uses them."""

    def __init__(self, nodes: list[Node], views: Views) -> None:
        self.nodes, self.inputs, members = nodes, list[Node](), set(nodes)
        steps: list[Any] = []

        @cache
        def place_of(value: Node) -> int:
            if value in members or value in views:
                steps.append((value.target, map_aggregate((value.args, value.kwargs), described)))
            else:
                steps.append(value.meta["val"]._replace(offset=0))
                self.inputs.append(value)
            return len(steps)

        def described(value: Any) -> Any:
            return place_of(value) if isinstance(value, Node) else repr(value)

        def is_used_outside(node: Node) -> bool:
            return any(is_used_outside(user) if user in views else user not in members for user in node.users)

        self.form = tuple(map(place_of, nodes)), tuple(steps)  # Equal for two that one compiled graph can serve
        self.needed = {index for index, node in enumerate(nodes) if is_used_outside(node)}

    def size(self) -> int:
        """The values that it writes, which is about what fusing its operators can save."""
        return sum(spec.shape.numel() for node in self.nodes if (spec := node.meta.get("val")))

    def function(self, outputs: Iterable[int]) -> Callable[..., list[Tensor]]:
        graph = Graph()
        values = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(self.inputs)}
        results = [copied(graph, values, node) for node in self.nodes]
        graph.output([results[index] for index in outputs])
        return GraphModule(torch.nn.Module(), graph).forward


def by_layer(
    graph: Graph,
    layer_of: Mapping[Node, int],
    compiled: Callable[[Piece, tuple[int, ...]], Callable[..., Any]],
    least_share: float = 0,
) -> Callable[..., list[Tensor]]:
    """Does what `graph` does, with a call for each piece. `layer_of` has the inputs that are weights.

    `compiled` takes a piece, and the places among its nodes of those that it is to give back. It is not called for
    like pieces that together do less than `least_share` of the work.
    """
    pieces, alike = pieces_of(graph, layer_of), defaultdict[Hashable, list[Piece]](list)
    for piece in pieces:
        alike[piece.form].append(piece)
    sizes = {form: len(each) * each[0].size() for form, each in alike.items()}
    calls = {}
    for form, each in alike.items():
        # The first layer and the last may need fewer results than the others.
        outputs = tuple(sorted(set[int]().union(*(piece.needed for piece in each))))
        repays = sizes[form] >= least_share * sum(sizes.values())
        calls[form] = named((compiled if repays else Piece.function)(each[0], outputs)), outputs

    whole = Graph()
    values = {node: whole.placeholder(f"input_{index}") for index, node in enumerate(inputs_of(graph))}
    for piece in pieces:
        function, outputs = calls[piece.form]
        results = whole.call_function(function, tuple(values[each] for each in piece.inputs))
        for place, index in enumerate(outputs):
            values[piece.nodes[index]] = whole.call_function(getitem, (results, place))
    whole.output(map_arg(graph.find_nodes(op="output")[0].args[0], partial(copied, whole, values)))
    return GraphModule(torch.nn.Module(), whole).forward


def inputs_of(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op == "placeholder"]


def written_inputs(graph: Graph) -> list[int]:
    """The places of those that it changes."""
    written = {storage_of(each) for node in graph.nodes for each in written_arguments(node)}
    return [place for place, node in enumerate(inputs_of(graph)) if node in written]


def named(function: Callable[..., Any]) -> Callable[..., Any]:
    def piece(*tensors: Tensor) -> Any:
        return function(*tensors)

    return piece


def copied(graph: Graph, values: dict[Node, Node], node: Node) -> Node:
    """The value of `node` in `graph`, under a name that tells nothing of its place in its own."""
    if node not in values:
        arguments = map_arg((node.args, node.kwargs), partial(copied, graph, values))
        values[node] = graph.create_node("call_function", node.target, *arguments)
    return values[node]


def pieces_of(graph: Graph, layer_of: Mapping[Node, int]) -> list[Piece]:
    """Neighbours that are not repeated stay one piece, and a shallow model is not cut at all."""
    graph.eliminate_dead_code()
    views, nodes = dict[Node, Node](), list[Node]()
    for node in (each for each in graph.nodes if each.op == "call_function"):
        if is_view(node):
            views[node] = views.get(base := node.all_input_nodes[0], base)
        else:
            nodes.append(node)
    if len(set(layer_of.values()) - {OUTSIDE}) < LEAST_REPEATS:
        return [Piece(nodes, views)] if nodes else []
    pieces = [Piece(part, views) for part in cut(nodes, views, layer_of)]
    counts, joined = Counter(piece.form for piece in pieces), list[Piece]()
    for is_repeated, neighbours in groupby(pieces, lambda piece: counts[piece.form] >= LEAST_REPEATS):
        run = list(neighbours)
        joined += run if is_repeated else [Piece([node for piece in run for node in piece.nodes], views)]
    return joined


def is_view(node: Node) -> bool:
    """Of one tensor. It can be made again at any later time."""
    return getattr(node.target, "is_view", False) and isinstance(node.meta.get("val"), Spec)


def storage_of(node: Node) -> Node:
    """The first node that may have the same memory."""
    if shares_memory(node.target) or node.target is getitem:
        return storage_of(node.all_input_nodes[0])
    return next(map(storage_of, written_arguments(node)), node)


def cut(nodes: list[Node], views: Views, layer_of: Mapping[Node, int]) -> Iterable[list[Node]]:
    """A part begins wherever another layer's weights are read."""
    sources = {node: [views.get(each, each) for each in node.all_input_nodes] for node in nodes}
    layers = {node: next((layer_of[each] for each in sources[node] if each in layer_of), None) for node in nodes}
    stays = {node for node in nodes if layers[node] is not None or node.is_impure()}
    shared = for_all_layers(sources, layers) - stays
    for node in reversed(nodes):
        if node in stays:
            stays.update(each for each in sources[node] if each not in shared)

    storage = cache(storage_of)
    parts, part_of, last_written = defaultdict[int, list[Node]](list), dict[Node, int](), dict[Node, int]()
    latest, layer = 0, None
    for node in nodes:
        if layers[node] not in (None, layer):
            latest, layer = latest + 1, layers[node]
        # What no weight waits for, such as the sum of a layer's gradient, goes to the first part that can compute it.
        ready = (max(part_of.get(each, 0), last_written.get(storage(each), 0)) for each in sources[node])
        is_item = node.target is getitem  # A tuple cannot pass from one part to another.
        part_of[node] = part_of[sources[node][0]] if is_item else latest if node in stays else max(ready, default=0)
        parts[part_of[node]].append(node)
        last_written |= {storage(each): latest for each in written_arguments(node)}
    return (parts[number] for number in sorted(parts))


def for_all_layers(sources: Mapping[Node, list[Node]], layers: Mapping[Node, int | None]) -> set[Node]:
    """What several layers read and none computes, such as a mask. Left in the first, it would make that one differ."""
    of_layers, readers, layer = set[Node](), defaultdict[Node, set[int | None]](set), None
    for node, inputs in sources.items():
        layer = layer if layers[node] is None else layers[node]
        if layers[node] not in (None, OUTSIDE) or not of_layers.isdisjoint(inputs):
            of_layers.add(node)
        for each in inputs:
            readers[each].add(layer)
    shared = {node for node in sources if node not in of_layers and len(readers[node] - {None, OUTSIDE}) > 1}
    for node in reversed(list(sources)):
        if node in shared:
            shared.update(sources[node])
    return shared
