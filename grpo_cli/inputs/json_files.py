"""Reading JSON and JSON Lines.

Not through `datasets`, which would turn a column such as "2024-01-01" into dates, and name no line in its errors.
"""

import json
from pathlib import Path
from typing import Any

from ..errors import BadInput
from .text_files import read_text


def read_json(path: Path) -> dict[str, Any]:
    text = read_text(path)
    if text.lstrip().startswith("["):
        return {f"row {number}": row for number, row in enumerate(parse(text, path, 1), 1)}
    # splitlines() would also cut at characters that JSON allows inside a string.
    lines = enumerate(text.split("\n"), 1)
    return {f"line {number}": parse(line, path, number) for number, line in lines if line.strip()}


def parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise BadInput(
            f"{path}, line {first_line + error.lineno - 1}, column {error.colno}: {error.msg}. "
            "The file must hold one JSON object on each line, or one JSON list of them."
        ) from error
