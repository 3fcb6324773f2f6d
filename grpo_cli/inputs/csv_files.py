"""Reading CSV and TSV. Every cell stays the text that was typed, so 007 and 1/2 reach a reward as they are.

Not through `datasets`, which would guess each column's type, and name no line in its errors.
"""

import csv
import io
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from ..errors import BadInput
from .columns import MAX_ROW_CHARACTERS, Rows, same_name
from .literals import is_broken_chat
from .text_files import read_text

DELIMITERS = ",;\t|"
MAX_LINES_TO_HEADER = 20


def read_csv(path: Path, prompt_column: str) -> Rows:
    lines = io.StringIO(read_text(path), newline="").readlines()
    if not any(map(str.strip, lines)):
        return {}
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    first_line, delimiter, header = find_header(lines, path, prompt_column)
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise BadInput(f"{path}, line {first_line}: the column {repeated[0]!r} is there twice.")
    width = len(header) - next(n for n, name in enumerate(reversed(header)) if name)
    prompt_names = [name for name in header if same_name(name, prompt_column)]
    left_out = [number for number in range(1, first_line) if lines[number - 1].strip(f"{delimiter} \r\n")]
    rows: Rows = {}
    for line, cells in records(lines, delimiter, path, first_line):
        if line == first_line or not any(map(str.strip, cells)):
            continue
        if list(map(str.strip, cells)) == header:
            left_out.append(line)
            continue
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise BadInput(
                f"{path}, line {line}: there are {len(cells)} cells for the {width} columns of line {first_line}. "
                f"Put a cell that holds {delimiter!r} or a line break in double quotes, and remove any notes."
            )
        row = {name: cell for name, cell in zip(header, cells, strict=False) if name}
        if not rows and any(same_name(row[name], prompt_column) for name in prompt_names):
            raise BadInput(f"{path}: both line {first_line} and line {line} could be the header. Remove one.")
        if any(is_broken_chat(row[name]) for name in prompt_names):
            raise BadInput(
                f"{path}, line {line}: the prompt begins as a list of messages, but is not valid JSON with a role and "
                "a text content in each."
            )
        rows[f"line {line}"] = row
    if left_out:
        warnings.warn(
            f"{path}: line {first_line} is read as the header. These lines come before it or repeat it, and are left "
            f"out: {str(left_out)[1:-1]:.200}.",
            stacklevel=1,
        )
    return rows


def find_header(lines: list[str], path: Path, prompt_column: str) -> tuple[int, str, list[str]]:
    """The first line that names the column of prompts, which also shows the delimiter."""
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    for above in range(MAX_LINES_TO_HEADER):
        for delimiter in dict.fromkeys(usual + DELIMITERS):
            with suppress(csv.Error):  # A cell over the limit, which another delimiter may split
                reader = csv.reader(islice(lines, above, None), delimiter=delimiter, skipinitialspace=True)
                header = [name.strip() for name in next(reader, [])]
                if any(same_name(name, prompt_column) for name in header):
                    return above + 1, delimiter, header
    number, first = next((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())
    raise BadInput(
        f"{path}, line {number}: there is no column {prompt_column!r} in {first!r:.200}, or in the lines just below. "
        "Name the column of prompts with --prompt_column."
    )


def records(lines: list[str], delimiter: str, path: Path, first_line: int) -> Iterator[tuple[int, list[str]]]:
    """From the header on, each with the line that it begins on."""
    lines, line = lines[first_line - 1 :], first_line
    try:
        # A space after a delimiter of the header is a way of typing, and then no part of a cell.
        as_typed, trimmed = (next(csv.reader(lines, delimiter=delimiter, skipinitialspace=s)) for s in (False, True))
        reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=as_typed[1:] != trimmed[1:])
        for cells in reader:
            yield line, cells
            line = first_line + reader.line_num
    except csv.Error as error:
        hint = "" if "limit" in str(error) else ' A cell that begins with " must end with one, and double those inside.'
        raise BadInput(f"{path}, line {line}: {error}.{hint}") from error
