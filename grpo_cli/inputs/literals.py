"""A list or a dict that is stored as text, as it must be in a table."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from grpo_runtime.data import is_prompt

# numpy prints an array of dicts with no commas. A string is matched only so that it is passed over.
STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")|\}\s+(?=\{)""")
BEGINS_AS_CHAT = re.compile(r"""\s*\[\s*\{.*["']role["']""", re.DOTALL)


def read_literal(text: str) -> Any:
    """JSON, or Python, which is what pandas and `datasets` write. None if it is neither."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):  # All that its manual lists
        return ast.literal_eval(STRING_OR_GAP.sub(lambda found: found[1] or "},", text.strip()))
    return None


def chat_in(text: str) -> list[Any] | None:
    """The messages, if the whole of `text` spells out a list of them."""
    found = read_literal(text) if BEGINS_AS_CHAT.match(text) else None
    return found if is_prompt(found) else None


def is_broken_chat(text: str) -> bool:
    """Text that quotes a chat, and goes on after it, is not."""
    if not BEGINS_AS_CHAT.match(text) or chat_in(text):
        return False
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(text.strip())[1] == len(text.strip())
    return True
