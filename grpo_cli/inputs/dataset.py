"""Reading prompts from a file or from the Hub."""

from pathlib import Path
from typing import Any

from grpo_runtime.data import is_prompt

from ..errors import BadInput
from .columns import MAX_ROW_CHARACTERS, Rows, find_column, same_name
from .csv_files import read_csv
from .json_files import read_json

CSV, JSON = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json")
FORMATS = (*JSON, *CSV, ".parquet")


def load_prompts(source: str, prompt_column: str, chat: bool, subset: str | None, split: str) -> Rows:
    """Each row has its prompt under "prompt", and no column is lost."""
    rows = {f"{source}, {location}": row for location, row in read_rows(source, prompt_column, subset, split).items()}
    if not rows:
        raise BadInput(f"{source} has no rows.")
    for location, row in rows.items():
        if not isinstance(row, dict):
            raise BadInput(f"{location}: a row must be an object with named columns, not {row!r:.60}.")
        if (size := sum(len(str(value)) for value in row.values())) > MAX_ROW_CHARACTERS:
            raise BadInput(f"{location}: the row has {size:,} characters, and the limit is {MAX_ROW_CHARACTERS:,}.")
        if not (column := find_column(prompt_column, row, location)):
            raise BadInput(
                f"{location}: there is no column {prompt_column!r}, only {list(row)}. "
                "Name the column of prompts with --prompt_column."
            )
        if not is_prompt(prompt := row[column]) or not str(prompt).strip():
            raise BadInput(f"{location}: the prompt is {prompt!r:.60}, not text or messages with a role and a content.")
        if column != "prompt" and "prompt" in row:
            row["original_prompt"] = row["prompt"]
        elif same_name(column, "prompt"):
            del row[column]
        row["prompt"] = [{"role": "user", "content": prompt}] if chat and isinstance(prompt, str) else prompt
    return rows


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
    from datasets import Dataset, load_dataset, load_from_disk

    try:
        if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
            rows = load_from_disk(path / split if (path / "dataset_dict.json").exists() or split != "train" else path)
        else:
            rows = Dataset.from_parquet(source) if path.is_file() else load_dataset(source, subset, split=split)
    except Exception as error:
        what = "as Parquet" if path.is_file() else f"as a file, or as a dataset with the split {split!r}"
        raise BadInput(f"{source} could not be loaded {what}: {error}") from error
    return {f"row {number}": row for number, row in enumerate(rows, 1)}
