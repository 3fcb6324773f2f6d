"""How large a graph is, and about how much device memory it takes."""

from dataclasses import dataclass

from .hlo import Graph, Operation

# Of one logical core, as a process sees it: a chip has 32 GiB for 2 on trn1, and 96 GiB for 4 on trn2.
CORE_BYTES = {"trn1": 16 << 30, "trn2": 24 << 30}
# A compiler keeps the results of these in memory. It computes the others as part of whatever uses them.
STORED = (
    *("dot", "convolution", "reduce", "reduce-window", "gather", "scatter", "dynamic-update-slice", "concatenate"),
    *("sort", "custom-call", "all-reduce", "all-gather", "reduce-scatter", "all-to-all", "while", "call"),
)
VIEWS = ("reshape", "transpose", "bitcast", "get-tuple-element", "tuple", "parameter", "constant")
MOST_FUSED_SOURCES = 4  # Beyond this a value is taken to be stored, as a long residual sum is.


@dataclass(frozen=True)
class Size:
    operations: int
    input_bytes: int
    output_bytes: int  # Counted in full, although one may overwrite an input
    working_bytes: int

    @property
    def total_bytes(self) -> int:
        return self.input_bytes + self.output_bytes + self.working_bytes


def size_of(graph: Graph) -> Size:
    entry = graph.entry
    inputs = sum(bytes_of(each) for each in entry if each.opcode == "parameter")
    return Size(len(graph.operations), inputs, bytes_of(entry[-1]), peak_live_bytes(entry))


def bytes_of(operation: Operation) -> int:
    return sum(array.bytes for array in operation.arrays)


def peak_live_bytes(body: list[Operation]) -> int:
    """In the order of the text. A stored value lives until the last use of anything that is computed from it."""
    multiplied = {operand for each in body if each.opcode == "dot" for operand in each.operands}
    for each in reversed(body):
        if each in multiplied and each.opcode in VIEWS:
            multiplied.update(each.operands)
    sources: dict[Operation, set[Operation]] = {}
    last_use: dict[Operation, int] = {}
    for place, each in enumerate(body[:-1]):
        sources[each] = set().union(*(sources[operand] for operand in each.operands))
        is_costly = each in multiplied or len(sources[each]) > MOST_FUSED_SOURCES
        if each.opcode in STORED or (is_costly and each.opcode not in VIEWS):
            last_use |= dict.fromkeys([*sources[each], each], place)
            sources[each] = {each}
    changes, outputs = [0] * (len(body) + 1), set(body[-1].operands)
    for place, each in enumerate(body):
        if each in last_use and each not in outputs:
            changes[place] += bytes_of(each)
            changes[last_use[each] + 1] -= bytes_of(each)
    alive = most = 0
    for change in changes:
        alive += change
        most = max(most, alive)
    return most


def in_units(size: int) -> str:
    return next(
        f"{size / 2**bits:.1f} {unit}"
        for bits, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB"))
        if size >> bits or bits == 10
    )


def described(graph: Graph, target: str) -> str:
    size = size_of(graph)
    sizes = {"inputs": size.input_bytes, "outputs": size.output_bytes, "working": size.working_bytes}
    parts = ", ".join(f"{name} {in_units(each)}" for name, each in sizes.items())
    fraction = size.total_bytes / CORE_BYTES[target]
    return f"{graph.name}: {size.operations:,} operations; {parts}; {fraction:.0%} of a {target} core"
