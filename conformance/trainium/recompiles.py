"""Why a graph was compiled again: what differs from an earlier one that the same code made."""

from collections import Counter
from itertools import zip_longest

from .hlo import Graph, Operation

LEAST_SIMILARITY = 0.5


def cause_of(graph: Graph, earlier: list[Graph]) -> str | None:
    """None if no earlier graph is much like it."""
    nearest = max(reversed(earlier), key=lambda other: similarity(graph, other), default=None)
    if nearest is None or similarity(graph, nearest) < LEAST_SIMILARITY:
        return None
    return f"{graph.name} is {nearest.name} again, but {difference(graph, nearest)}."


def similarity(one: Graph, other: Graph) -> float:
    ours, theirs = (Counter((each.opcode, each.source) for each in work_of(graph)) for graph in (one, other))
    return (ours & theirs).total() / max((ours | theirs).total(), 1)


def work_of(graph: Graph) -> list[Operation]:
    return [each for each in graph.entry if each.opcode not in ("parameter", "constant", "tuple")]


def leaves_of(graph: Graph) -> list[Operation]:
    """The inputs and constants, in the order of their first use."""
    used = dict.fromkeys(operand for each in graph.entry for operand in each.operands)
    return [each for each in used if each.opcode in ("parameter", "constant")]


def difference(graph: Graph, earlier: Graph) -> str:
    def described(leaf: Operation) -> str:
        return f"the constant {leaf.literal}" if leaf.opcode == "constant" else f"an input of {leaf.shape}"

    def user_of(leaf: Operation) -> str:
        return next(each for each in graph.entry if leaf in each.operands).source

    pairs = list(zip(leaves_of(graph), leaves_of(earlier), strict=False))
    by_shape = [pair for pair in pairs if pair[0].opcode == pair[1].opcode == "parameter"]
    for now, before in by_shape + pairs:  # A new shape changes constants too, and is then the cause.
        if described(now) != described(before):
            is_scalar = now.opcode != before.opcode and not now.arrays[0].dims
            hint = " (torch-xla makes constants of the numbers 0 and 1, and inputs of others)" * is_scalar
            return f"{user_of(now)} takes {described(now)} where it took {described(before)}{hint}"
    for new, old in zip_longest(work_of(graph), work_of(earlier)):
        if new is None or old is None or new.opcode != old.opcode:
            return f"its operations differ from {(new or old).source} on"
        if (forms := [(each.shape, each.attributes.partition(", metadata=")[0]) for each in (new, old)])[0] != forms[1]:
            return f"{new.source} has {new.opcode} of {''.join(forms[0])} where it had {''.join(forms[1])}"
    return "its outputs, or the inputs that they overwrite, differ"
