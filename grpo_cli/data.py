"""Reading prompts from a file or from the Hub."""

import json
from pathlib import Path
from typing import Any

from .errors import BadInput
from .text import read_text

FORMATS = (".jsonl", ".json", ".parquet")


def load_rows(source: str, prompt_column: str, chat: bool) -> list[dict[str, Any]]:
    """The rows, each with its prompt under "prompt". Every other column is kept for the reward functions."""
    rows = read_rows(source)
    if not rows:
        raise BadInput(f"{source} has no rows.")
    for place, row in rows.items():
        if not isinstance(row, dict):
            raise BadInput(f"{source}, {place}: a row must be an object with named columns, not {row!r:.60}.")
        if prompt_column not in row:
            raise BadInput(
                f"{source}, {place}: there is no column {prompt_column!r}, only {list(row)}. "
                "Name the column of prompts with --prompt_column."
            )
        prompt = row[prompt_column]
        if not prompt or not isinstance(prompt, str | list):
            raise BadInput(f"{source}, {place}: the prompt is {prompt!r:.60}, not text or a list of messages.")
        if prompt_column != "prompt" and "prompt" in row:
            row["original_prompt"] = row["prompt"]
        row["prompt"] = [{"role": "user", "content": prompt}] if chat and isinstance(prompt, str) else prompt
    return list(rows.values())


def read_rows(source: str) -> dict[str, Any]:
    """Each row under the name of its place, for error messages."""
    path = Path(source)
    suffix = path.suffix.lower()
    if path.is_file() and suffix not in FORMATS:
        raise BadInput(f"{source} is not in a format that can be read. Give a {', '.join(FORMATS)} file.")
    if suffix in FORMATS and not path.is_file():
        raise BadInput(f"There is no file {source}.")
    if suffix in (".jsonl", ".json"):
        return read_json(path)
    from datasets import Dataset, load_dataset

    try:
        rows = Dataset.from_parquet(source) if path.is_file() else load_dataset(source, split="train")
    except Exception as error:
        what = "as Parquet" if path.is_file() else "as a file, or as a dataset with a train split"
        raise BadInput(f"{source} could not be loaded {what}: {error}") from error
    return {f"row {number}": row for number, row in enumerate(rows, 1)}


def read_json(path: Path) -> dict[str, Any]:
    """Not through `datasets`, which would turn a column such as "2024-01-01" into dates and name no line."""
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
