"""Reading JSON and JSON Lines.

Not through `datasets`, which would turn a column such as "2024-01-01" into dates, and name no line in its errors.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import BadInput
from .text_files import read_text

BETWEEN_ROWS = re.compile(r"[\s,]*")


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    if text.lstrip().startswith("["):
        return read_list(text, path)
    rows = {}
    for number, line in enumerate(io.StringIO(text, newline=""), 1):
        if line.strip():
            with located(path, number):
                rows[f"line {number}"] = json.loads(line.rstrip())
    return rows


def read_list(text: str, path: Path) -> dict[str, Any]:
    """The whole is parsed to check its syntax, and then each row alone, as only that tells its line."""
    with located(path, 1), suppress(RecursionError):
        json.loads(text, parse_int=str)
    rows: dict[str, Any] = {}
    decoder, line, start, end = json.JSONDecoder(), 1, 0, text.index("[") + 1
    while (gap := BETWEEN_ROWS.match(text, end)) and text[gap.end()] != "]":
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        with located(path, line):
            rows[f"line {line} (row {len(rows) + 1})"], end = decoder.raw_decode(text, start)
    return rows


@contextmanager
def located(path: Path, first_line: int) -> Iterator[None]:
    try:
        yield
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: {error.msg}. "
            "The file must hold one JSON object on each line, or one JSON list of them."
        ) from error
    except RecursionError:
        raise BadInput(f"{path}, line {first_line}: the row is nested too deeply for the JSON parser.") from None
    except ValueError as error:  # A whole number of thousands of digits
        raise BadInput(f"{path}, line {first_line}: {error}.") from error
