"""Reading HLO text, as far as the compiler's rules need. torch-xla's own parser is not open to Python."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([a-z][\w-]*)\((.*)")
HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
ARRAY = re.compile(r"\b([a-z]\w*)\[([^\]]*)\]")
USER_LINE = re.compile(r'op_name="(?:[^"]*?)<<(.*?)>>')
ANY_LINE = re.compile(r'source_file="(.*?)" source_line=(\d+)')


class Array(NamedTuple):
    dtype: str
    dims: tuple[str, ...]  # "3", or for a dynamic one "<=3" or "?"

    @property
    def sizes(self) -> list[int]:
        return [int(dim.removeprefix("<=").replace("?", "1")) for dim in self.dims]

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return math.prod(self.sizes) * (max(int(bits[0]) // 8, 1) if bits else 1)

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(self.dims)}]"


@dataclass(eq=False)
class Operation:
    name: str
    arrays: list[Array]  # Several, of a tuple
    opcode: str
    literal: str  # What stands in its brackets
    attributes: str
    operands: list["Operation"] = field(default_factory=list)
    called: list["Operation"] = field(default_factory=list)  # The body of its `to_apply`
    line: str = ""

    @property
    def dtypes(self) -> set[str]:
        return {array.dtype for array in self.arrays}

    @property
    def shape(self) -> str:
        return ", ".join(map(str, self.arrays))

    def attribute(self, name: str) -> str:
        found = re.search(rf'\b{name}=(\{{[^}}]*\}}|"[^"]*"|[^\s,}}]+)', self.attributes)
        return found[1].strip('"{}') if found else ""

    @property
    def source(self) -> str:
        """The user's line if it is known, and else the innermost one."""
        found = ANY_LINE.search(self.attributes)
        innermost = ":".join(found.groups()) if found and not found[1].endswith("trainium/watching.py") else None
        return self.line or innermost or "an unknown line"


@dataclass
class Graph:
    text: str = field(repr=False)
    name: str = ""
    proto: bytes = field(default=b"", repr=False)  # An HloModuleProto, for neuronx-cc

    @cached_property
    def computations(self) -> dict[str, list[Operation]]:
        """The entry is under "", and each body ends with its root."""
        found: dict[str, list[Operation]] = {}
        body: dict[str, Operation] = {}
        for line in self.text.splitlines():
            if header := HEADER.match(line):
                name, body = "" if header[1] else header[2], {}
            elif match := INSTRUCTION.match(line):
                literal, attributes = split_at_bracket(match[5])
                arrays = [Array(kind, tuple(filter(None, dims.split(",")))) for kind, dims in ARRAY.findall(match[3])]
                body[match[2]] = operation = Operation(match[2], arrays, match[4], literal, attributes)
                if operation.opcode not in ("constant", "parameter"):
                    operation.operands = [body[word] for word in re.findall(r"[\w.-]+(?=,|$)", literal) if word in body]
                operation.called = found.get(operation.attribute("to_apply").lstrip("%") or " ", [])
                if match[1]:
                    root = operation
            elif line.startswith("}") and body:
                found[name], body = [*(each for each in body.values() if each is not root), root], {}
        for operation in (each for body in found.values() for each in reversed(body)):
            # A call of the user's may make several operations, and only its last is marked with the line.
            operation.line = marked[1] if (marked := USER_LINE.search(operation.attributes)) else operation.line
            for operand in operation.operands:
                operand.line = operation.line
        if "" not in found:
            raise ValueError("This is not the text of an HLO module: it has no ENTRY computation.")
        return found

    @property
    def entry(self) -> list[Operation]:
        return self.computations[""]

    @property
    def operations(self) -> list[Operation]:
        return [operation for body in self.computations.values() for operation in body]


def split_at_bracket(rest: str) -> tuple[str, str]:
    """Around the one that closes an opening bracket just before `rest`."""
    depth = 1
    for bracket in re.finditer(r"[()]", rest):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return rest[: bracket.start()], rest[bracket.end() :]
    return rest, ""
