"""A list or a dict that is stored as text, as it must be in a table."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from grpo_runtime.data import is_prompt

CSV = (".csv", ".tsv")
STRING = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
# In these two, a string is matched only so that it is passed over. numpy prints an array of dicts with no commas.
STRING_OR_GAP = re.compile(rf"({STRING})|\}}\s+(?=\{{)")
STRING_OR_BRACKET = re.compile(rf"{STRING}|[][]")
BEGINS_AS_CHAT = re.compile(r"""\s*\[\s*\{.*["']role["']""", re.DOTALL)


def is_table(source: str) -> bool:
    return Path(source).suffix.lower() in CSV


class ArraysAsLists(ast.NodeTransformer):
    """Inside a dict, `datasets` writes a list as numpy's `array([...], dtype=object)`."""

    def visit_Call(self, node: ast.Call) -> Any:
        is_array = isinstance(node.func, ast.Name) and node.func.id == "array" and len(node.args) == 1
        return self.visit(node.args[0]) if is_array else node

    def visit_Constant(self, node: ast.Constant) -> ast.Constant:
        if node.value is ...:
            raise ValueError("numpy has left out the middle of a long array.")
        return node


def read_literal(text: str) -> Any:
    """JSON, or Python, which is what pandas and `datasets` write. None if it is neither."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):  # All that its manual lists
        tree = ast.parse(STRING_OR_GAP.sub(lambda found: found[1] or "},", text.strip()), mode="eval")
        return ast.literal_eval(ArraysAsLists().visit(tree))
    return None


def chat_in(text: str) -> list[Any] | None:
    """The messages, if the whole of `text` spells out a list of them."""
    found = read_literal(text) if BEGINS_AS_CHAT.match(text) else None
    return found if is_prompt(found) else None


def is_broken_chat(text: str) -> bool:
    """Text that quotes a list, and goes on after it, is not."""
    if not BEGINS_AS_CHAT.match(text) or chat_in(text):
        return False
    depth = 0
    for found in STRING_OR_BRACKET.finditer(text):
        depth += {"[": 1, "]": -1}.get(found[0], 0)
        if not depth:
            return not text[found.end() :].strip() or read_literal(text[: found.end()]) is None
    return True
