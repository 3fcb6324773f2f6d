"""Reading CSV and TSV. Every cell stays the text that was typed, so 007 and 1/2 reach a reward as they are.

Not through `datasets`, which would guess each column's type, and name no line in its errors.
"""

import ast
import csv
import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import BadInput
from .columns import MAX_ROW_CHARACTERS, Rows, same_name
from .text_files import read_text

DELIMITERS = ",;\t|"
MAX_LINES_TO_HEADER = 20


def read_csv(path: Path, prompt_column: str) -> Rows:
    text = read_text(path)
    if not text.strip():
        return {}
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first_line, delimiter, header = find_header(text, path, prompt_column)
    if repeated := sorted({name for name in header if name and header.count(name) > 1}):
        raise BadInput(f"{path}, line {first_line}: the column {repeated[0]!r} is there twice.")
    width = len(header) - next(n for n, name in enumerate(reversed(header)) if name)
    prompt_names = {name for name in header if same_name(name, prompt_column)}
    rows: Rows = {}
    for line, cells in records(text, delimiter, path, first_line):
        if line == first_line or not any(map(str.strip, cells)) or list(map(str.strip, cells)) == header:
            continue
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise BadInput(
                f"{path}, line {line}: there are {len(cells)} cells for the {width} columns of line {first_line}. "
                f"Put a cell that holds {delimiter!r} or a line break in double quotes, and remove any notes."
            )
        if not rows and any(same_name(cell, prompt_column) for cell in cells):
            raise BadInput(f"{path}: both line {first_line} and line {line} could be the header. Remove one.")
        rows[f"line {line}"] = {
            name: as_prompt(cell, f"{path}, line {line}") if name in prompt_names else cell
            for name, cell in zip(header, cells, strict=False)
            if name
        }
    return rows


def find_header(text: str, path: Path, prompt_column: str) -> tuple[int, str, list[str]]:
    """The first line that names the column of prompts, which also shows the delimiter."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    lines = list(islice(io.StringIO(text), MAX_LINES_TO_HEADER))
    for number, line in enumerate(lines, 1):
        for delimiter in usual + DELIMITERS:
            header = [
                name.strip()
                for name in next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
            ]
            if any(same_name(name, prompt_column) for name in header):
                return number, delimiter, header
    first = next((line.strip() for line in lines if line.strip()), "")
    raise BadInput(
        f"{path}, line 1: there is no column {prompt_column!r} in {first!r:.200}, or in the lines just below. "
        "Name the column of prompts with --prompt_column."
    )


def records(text: str, delimiter: str, path: Path, first_line: int) -> Iterator[tuple[int, list[str]]]:
    """Each with the line that it begins on."""
    lines = list(islice(io.StringIO(text), first_line - 1, None))
    # A space after each delimiter of the header is a way of typing, and then no part of a cell.
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=f"{delimiter} " in lines[0])
    line = first_line
    try:
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        hint = "" if "limit" in str(error) else ' A cell that begins with " must end with one, and double those inside.'
        raise BadInput(f"{path}, line {line}: {error}.{hint}") from error


def as_prompt(cell: str, location: str) -> Any:
    """A chat is written in a cell as JSON, or as Python, which is how pandas writes it."""
    if not re.match(r"""\s*\[\s*\{.*["']role["']""", cell, re.DOTALL):
        return cell
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, RecursionError):
            return parse(cell.strip())
    raise BadInput(f"{location}: the prompt begins as a list of messages, but is not valid JSON.")
