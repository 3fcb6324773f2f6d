"""The published rules of AWS's compiler, neuronx-cc, that a graph's HLO can break.

Each code is that of a page under compiler/error-codes in the Neuron SDK's documents. Logs prefix it with NCC_.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from .hlo import Graph, Operation

WIDE_INTEGERS = {"s32", "u32", "s64", "u64"}
CUSTOM_CALLS = {
    *("ResizeNearest", "ResizeBilinear", "ResizeNearestGrad", "NeuronBoundaryMarker-Start", "NeuronBoundaryMarker-End"),
    *(f"AwsNeuronModuleMarker{end}-{way}" for end in ("Start", "End") for way in ("Forward", "Backward")),
    *(
        f"AwsNeuron{name}"
        for name in (
            *("Erf", "Gelu", "GeluApprxTanh", "GeluBackward", "Silu", "SiluBackward", "RmsNorm", "Softmax"),
            *("SoftmaxBackward", "CollectiveMatmul", "IntMatmult", "ArgMax", "ArgMin", "TopK", "DropoutMaskV1"),
            *("CustomNativeKernel", "CustomOp", "DevicePrint", "LNCShardingConstraint", "TransferWithStaticRing"),
        )
    ),
}
KEEP_THE_VALUES = ("reshape", "broadcast", "convert", "transpose", "copy", "bitcast")


@dataclass(frozen=True)
class Rule:
    code: str
    level: str  # "warning" where AWS's documents disagree, or are silent, on whether it is an error
    text: str
    is_broken_by: Callable[[Operation], object]


@dataclass(frozen=True)
class Violation:
    code: str
    level: str
    text: str
    operation: str
    source: str  # The Python line that made the operation

    def __str__(self) -> str:
        return f"{self.source}: {self.level} NCC_{self.code} in {self.operation}: {self.text}"


def on(opcode: str, test: Callable[[Operation], object] = lambda _: True) -> Callable[[Operation], object]:
    return lambda operation: operation.opcode == opcode and test(operation)


def typed(*dtypes: str) -> Callable[[Operation], object]:
    return lambda operation: operation.dtypes.intersection(dtypes)


def takes(operation: Operation, dtypes: set[str]) -> bool:
    return any(operand.dtypes & dtypes for operand in operation.operands)


def is_integer(operation: Operation) -> bool:
    return any(re.fullmatch(r"pred|[su]\d+", dtype) for dtype in operation.dtypes)


def combiner(scatter: Operation) -> str:
    return scatter.called[-1].opcode


def is_top_k_of_integers(operation: Operation) -> bool:
    """torch-xla lowers `topk` to a sort, which AWS's libraries turn into their own TopK."""
    is_top_k = operation.opcode == "topk" or operation.attribute("custom_call_target").endswith("TopK")
    is_top_k |= operation.opcode == "sort" and "topk" in operation.attribute("op_type")
    return is_top_k and bool(operation.operands[0].dtypes & {"s32", "s64"})


def dilates(operation: Operation, side: str) -> bool:
    return any(size not in ("", "1") for size in operation.attribute(f"{side}_dilate").split("x"))


def counts_past_the_end(operation: Operation) -> bool:
    """Whether its indices are a count, and go beyond the axis that they index."""
    indices = operation.operands[len(operation.operands) // 2]
    axes = operation.attribute("start_index_map") or operation.attribute("scatter_dims_to_operand_dims")
    while indices.opcode in KEEP_THE_VALUES:
        indices = indices.operands[0]
    if indices.opcode != "iota" or not axes.isdecimal():
        return False
    length = indices.arrays[0].sizes[int(indices.attribute("iota_dimension"))]
    return length > operation.operands[0].arrays[0].sizes[int(axes)]


def holds_beyond(operation: Operation, dtype: str, low: int, high: int) -> bool:
    numbers = re.findall(r"-?\d+", re.sub(r"/\*.*?\*/", "", operation.literal))
    return dtype in operation.dtypes and any(not low <= int(number) <= high for number in numbers)


AS_FLOATS = "is computed in fp32, which is exact only up to 2^24. Convert to a float type first."
RULES = [
    Rule(
        "EMOD025",
        "error",
        "A dimension is dynamic. Pad to a fixed size, and mask.",
        lambda operation: any(not dim.isdecimal() for array in operation.arrays for dim in array.dims),
    ),
    Rule(
        "EVRF004", "error", "Complex types are not supported. Keep the two parts as real tensors.", typed("c64", "c128")
    ),
    Rule(
        "EVRF005",
        "error",
        "This 8-bit float type is not supported.",
        typed("f8e4m3fnuz", "f8e4m3b11fnuz", "f8e5m2fnuz"),
    ),
    Rule("EVRF051", "error", "trn1 and trn2 lack this 8-bit float type.", typed("f8e4m3fn")),
    Rule(
        "EVRF011",
        "error",
        "A convolution may not both stride and dilate its input.",
        on("convolution", lambda op: dilates(op, "lhs") and set(op.attribute("stride").split("x")) - {"", "1"}),
    ),
    Rule("ESPP004", "error", "4-bit floats are not supported. Use bf16.", typed("f4e2m1fn")),
    Rule(
        "EVRF006",
        "error",
        "Only the default random-number algorithm is supported. Leave XLA_RNG_BIT_GENERATOR unset.",
        on("rng-bit-generator", lambda operation: operation.attribute("algorithm") != "rng_default"),
    ),
    Rule(
        "EVRF010",
        "error",
        "A convolution may not dilate both its input and its kernel.",
        on("convolution", lambda operation: dilates(operation, "lhs") and dilates(operation, "rhs")),
    ),
    Rule(
        "EVRF013", "error", "Top-k does not take 32- or 64-bit integers. Convert to a float type.", is_top_k_of_integers
    ),
    Rule(
        "EVRF015",
        "error",
        "The compiler does not know this custom call.",
        on("custom-call", lambda operation: operation.attribute("custom_call_target") not in CUSTOM_CALLS),
    ),
    Rule(
        "EVRF016",
        "error",
        "A scatter may not sum integers or booleans. Convert to a float type first.",
        on("scatter", lambda operation: is_integer(operation) and combiner(operation) in ("add", "or")),
    ),
    Rule("EVRF017", "error", "A window may not dilate its input.", on("reduce-window", lambda op: dilates(op, "lhs"))),
    Rule("EVRF018", "error", "A window may not be dilated.", on("reduce-window", lambda op: dilates(op, "rhs"))),
    Rule(
        "EVRF019",
        "error",
        "A window may reduce only one tensor, so it cannot also give indices.",
        on("reduce-window", lambda operation: len(operation.operands) != 2),
    ),
    Rule(
        "EVRF022",
        "error",
        "Only 32-bit values can be shifted right. Convert to int32.",
        on("shift-right-arithmetic", lambda operation: not operation.dtypes & {"s32", "u32", "f32"}),
    ),
    Rule(
        "EVRF029",
        "warning",
        "trn2 is reported to reject a sort, and `topk` and `quantile` become one. Bisect for a cut-off instead.",
        on("sort"),
    ),
    Rule("EVRF031", "error", "The indices of this scatter run past its axis.", on("scatter", counts_past_the_end)),
    Rule("EVRF056", "error", "The indices of this gather run past its axis.", on("gather", counts_past_the_end)),
    Rule(
        "EVRF035",
        "warning",
        f"A product of integer matrices {AS_FLOATS}",
        on("dot", lambda op: takes(op, WIDE_INTEGERS)),
    ),
    Rule(
        "EVRF060",
        "warning",
        f"A scatter that combines integers {AS_FLOATS}",
        on(
            "scatter",
            lambda op: op.dtypes & WIDE_INTEGERS and combiner(op) in ("add", "multiply", "minimum", "maximum"),
        ),
    ),
    Rule("EVRF061", "warning", f"An all-reduce of integers {AS_FLOATS}", on("all-reduce", typed(*WIDE_INTEGERS))),
    Rule("EVRF062", "warning", "A power of int64 is computed in int32.", on("power", typed("s64", "u64"))),
    Rule(
        "EVRF063", "warning", f"A reduce-scatter of integers {AS_FLOATS}", on("reduce-scatter", typed(*WIDE_INTEGERS))
    ),
    Rule(
        "ESFH002",
        "error",
        "This unsigned constant does not fit the 32 bits that the device has.",
        on("constant", lambda operation: holds_beyond(operation, "u64", 0, 2**32 - 1)),
    ),
    Rule(
        "EVRF001",
        "error",
        "The operator is not supported. `neuronx-cc list-operators --framework XLA` lists those that are.",
        on("triangular-solve"),
    ),
]


def violations(graph: Graph | str) -> list[Violation]:
    """Of a graph or of its HLO text, with one for each rule and line."""
    found: dict[tuple[str, str], Violation] = {}
    for operation in (Graph(graph) if isinstance(graph, str) else graph).operations:
        for rule in RULES:
            if rule.is_broken_by(operation):
                what = f"{operation.attribute('custom_call_target') or operation.opcode} of {operation.shape}"
                key = rule.code, operation.source
                found.setdefault(key, Violation(rule.code, rule.level, rule.text, what, operation.source))
    return list(found.values())
