"""Reading prompts from a file or from the Hub."""

import warnings
from pathlib import Path
from typing import Any

from grpo_runtime.data import check_characters, is_prompt

from ..errors import BadInput
from .columns import MAX_ROW_CHARACTERS, Rows, find_column, same_name
from .csv_files import read_csv
from .json_files import read_json
from .literals import CSV, chat_in, is_table

JSON = (".jsonl", ".ndjson", ".json")
FORMATS = (*JSON, *CSV, ".parquet")
MAX_DEPTH = 200  # The JSON parser takes rows that are too deep for Python to copy.


def load_prompts(source: str, prompt_column: str, chat: bool, subset: str | None, split: str) -> Rows:
    """Each row has its prompt under "prompt", and no column is lost."""
    rows = {f"{source}, {location}": row for location, row in read_rows(source, prompt_column, subset, split).items()}
    if not rows:
        raise BadInput(f"{source} has no rows.")
    decoded = []
    for location, row in rows.items():
        check_size(row, location)
        if not (column := find_column(prompt_column, row, location)):
            raise BadInput(
                f"{location}: there is no column {prompt_column!r}, only {list(row)}. "
                "Name the column of prompts with --prompt_column."
            )
        prompt = row[column]
        if isinstance(prompt, str) and (messages := chat_in(prompt)):
            check_size({column: messages}, location)
            prompt = messages
            decoded.append(location)
        if not is_prompt(prompt) or not str(prompt).strip():
            raise BadInput(f"{location}: the prompt is {prompt!r:.60}, not text or messages with a role and a content.")
        check_characters(prompt, location)
        prompt = without_nulls(prompt, but_in="arguments")
        if column != "prompt" and "prompt" in row:
            row["original_prompt"] = row["prompt"]
        elif same_name(column, "prompt"):
            del row[column]
        row["prompt"] = [{"role": "user", "content": prompt}] if chat and isinstance(prompt, str) else prompt
    if decoded and not is_table(source):  # A table has no other way to hold a chat.
        warnings.warn(
            f"{decoded[0]}: the prompt is text that spells out a list of messages, and is read as that chat. That is "
            f"so in {len(decoded)} of {len(rows)} rows. To ask about such text, make it the content of a message.",
            stacklevel=1,
        )
    return rows


def check_size(row: Any, location: str) -> None:
    if depth_of(row) > MAX_DEPTH:
        raise BadInput(f"{location}: the row is nested too deeply. The limit is {MAX_DEPTH} levels.")
    if not isinstance(row, dict):
        raise BadInput(f"{location}: a row must be an object with named columns, not {row!r:.60}.")
    if (size := sum(len(str(value)) for value in row.values())) > MAX_ROW_CHARACTERS:
        raise BadInput(f"{location}: the row has {size:,} characters, and the limit is {MAX_ROW_CHARACTERS:,}.")


def depth_of(value: Any) -> int:
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, dict | list)]:
        depth += 1
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    return depth


def read_rows(source: str, prompt_column: str, subset: str | None, split: str) -> dict[str, Any]:
    path = Path(source)
    suffix = path.suffix.lower()
    if path.is_file() and suffix not in FORMATS:
        raise BadInput(f"{source} is not in a format that can be read. Give a {', '.join(FORMATS)} file.")
    if suffix in FORMATS and not path.is_file():
        raise BadInput(f"There is no file {source}.")
    if suffix in JSON:
        return read_json(path)
    if suffix in CSV:
        return read_csv(path, prompt_column)
    return read_dataset(source, prompt_column, subset, split)


def read_dataset(source: str, prompt_column: str, subset: str | None, split: str) -> Rows:
    from datasets import Dataset, load_dataset, load_from_disk

    path = Path(source)
    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            found = load_from_disk(path / split if (path / "dataset_dict.json").exists() or split != "train" else path)
        else:
            found = Dataset.from_parquet(source) if path.is_file() else load_dataset(source, subset, split=split)
    except Exception as error:
        what = "as Parquet" if path.is_file() else f"as a file, or as a dataset with the split {split!r}"
        raise BadInput(f"{source} could not be loaded {what}: {error}") from error
    prompt_names = [name for name in found.column_names if same_name(name, prompt_column)]
    rows: Rows = {}
    try:
        for number, row in enumerate(found, 1):
            rows[f"row {number}"] = row | {name: without_nulls(row[name]) for name in prompt_names}
    except UnicodeDecodeError as error:
        raise BadInput(f"{source}, row {len(rows) + 1}: a cell is not UTF-8 ({error.reason}).") from error
    return rows


def without_nulls(value: Any, but_in: str | None = None) -> Any:
    """Arrow gives each message and tool call the keys of all the others, as nulls, which a template would print.

    They stay in a file that is exported from it. Only in a tool's arguments can a null be meant.
    """
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None}
        return {key: item if key == but_in else without_nulls(item, but_in) for key, item in kept.items()}
    return [without_nulls(item, but_in) for item in value] if isinstance(value, list) else value
