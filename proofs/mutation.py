"""Change one operator, number or call at a time in the reference's maths, and list what no scenario catches.

python -m proofs.mutation [FILE[:LINE] ...]

Mutation tools start a test command for each mutant, and importing torch would then take longer than judging does.
"""

import ast
import sys
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from conformance.fixtures.runs import observe
from conformance.oracle import load as oracle
from scenarios import CATALOGUE

from .forks import Edit, import_fork
from .screening import QUICK, Fork, catches, on_every_core

FILES = ("advantages.py", "losses.py", "objective.py", "logprobs.py")
OPERATORS: dict[type, list[type]] = {
    **{ast.Add: [ast.Sub], ast.Sub: [ast.Add], ast.Mult: [ast.Div], ast.Div: [ast.Mult]},
    **{ast.BitAnd: [ast.BitOr], ast.BitOr: [ast.BitAnd], ast.And: [ast.Or], ast.Or: [ast.And]},
    **{ast.Lt: [ast.LtE, ast.Gt], ast.LtE: [ast.Lt, ast.GtE], ast.Gt: [ast.GtE, ast.Lt], ast.GtE: [ast.Gt, ast.LtE]},
    **{ast.Eq: [ast.NotEq], ast.Is: [ast.IsNot], ast.IsNot: [ast.Is]},
}
REMOVABLE = ("detach", "clamp", "exp", "square", "sqrt", "nan_to_num", "masked_fill", "float")
SWAPS = {"nansum": "sum", "nanmean": "mean", "sum": "mean", "mean": "sum", "all": "any", "any": "all"}
SWAPS |= {"minimum": "maximum", "sum_B1": "mean_B1", "mean_B1": "sum_B1"}


class Mutant(NamedTuple):
    file: str
    line: int
    change: str
    source: str


def variations(node: ast.AST) -> Iterator[ast.AST]:
    if isinstance(node, ast.BinOp):
        yield from (ast.BinOp(node.left, other(), node.right) for other in OPERATORS.get(type(node.op), []))
    elif isinstance(node, ast.BoolOp):
        yield from (ast.BoolOp(other(), node.values) for other in OPERATORS[type(node.op)])
    elif isinstance(node, ast.Compare):
        yield from (ast.Compare(node.left, [op()], node.comparators) for op in OPERATORS.get(type(node.ops[0]), []))
    elif isinstance(node, ast.UnaryOp):
        yield node.operand
    elif isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield ast.Constant(not node.value if isinstance(node.value, bool) else node.value + 1)
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr in REMOVABLE:
            yield node.func.value
        if node.func.attr in SWAPS:
            yield ast.Call(ast.Attribute(node.func.value, SWAPS[node.func.attr]), node.args, node.keywords)


def mutants(file: str) -> Iterator[Mutant]:
    source = (oracle.FOLDER / file).read_text()
    functions = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)]
    nodes: dict[Any, None] = {node: None for each in functions for line in each.body for node in ast.walk(line)}
    for node in nodes:
        for other in variations(node):
            lines = source.splitlines(keepends=True)
            before = "".join(lines[: node.lineno - 1]) + lines[node.lineno - 1][: node.col_offset]
            after = lines[node.end_lineno - 1][node.end_col_offset :] + "".join(lines[node.end_lineno :])
            new = ast.unparse(other)
            yield Mutant(file, node.lineno, f"{ast.unparse(node)} -> {new}", f"{before}({new}){after}")


@cache
def lines_run(scenario_id: str) -> set[tuple[str, int]]:
    lines = set()

    def trace(frame: Any, event: str, _: Any) -> Any:
        folder, _, file = frame.f_code.co_filename.rpartition("/")
        if folder != str(oracle.FOLDER):
            return None
        lines.add((file, frame.f_lineno))
        return trace

    sys.settrace(trace)
    try:
        observe(Fork(oracle.package().GRPOTrainer), CATALOGUE[scenario_id].run)
    finally:
        sys.settrace(None)
    return lines


def survives(mutant: Mutant) -> bool:
    original = (oracle.FOLDER / mutant.file).read_text()
    with tempfile.TemporaryDirectory() as folder:
        fork = Fork(import_fork(Path(folder), Edit(mutant.file, original, mutant.source)).GRPOTrainer)
        return not any(catches(each, fork) for each in QUICK if (mutant.file, mutant.line) in lines_run(each))


def main() -> None:
    made = sorted(
        mutant
        for file in FILES
        for mutant in mutants(file)
        if any(map(f"{file}:{mutant.line}".startswith, sys.argv[1:] or [""]))
    )
    survivors = [mutant for mutant, survived in zip(made, on_every_core(survives, made), strict=True) if survived]
    for mutant in survivors:
        print(f"{mutant.file}:{mutant.line}  {mutant.change}")
    print(f"{len(made) - len(survivors)} of {len(made)} mutants were caught.")


if __name__ == "__main__":
    main()
