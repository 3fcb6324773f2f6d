"""Reading prompts from a file or from the Hub."""

import json
from pathlib import Path
from typing import Any

from .columns import MOST_ROW_CHARACTERS, column_for, same_name
from .errors import BadInput
from .tables import read_table
from .text import read_text

TABLES, JSON = (".csv", ".tsv"), (".jsonl", ".ndjson", ".json")
FORMATS = (*JSON, *TABLES, ".parquet")


def placed_rows(source: str, prompt_column: str, chat: bool, subset: str | None, split: str) -> dict[str, Any]:
    """Each row under the name of its place, for error messages. Its prompt is under "prompt", and no column is lost."""
    rows = {f"{source}, {place}": row for place, row in read_rows(source, prompt_column, subset, split).items()}
    if not rows:
        raise BadInput(f"{source} has no rows.")
    for place, row in rows.items():
        if not isinstance(row, dict):
            raise BadInput(f"{place}: a row must be an object with named columns, not {row!r:.60}.")
        if (size := sum(len(str(value)) for value in row.values())) > MOST_ROW_CHARACTERS:
            raise BadInput(f"{place}: the row has {size:,} characters, and the limit is {MOST_ROW_CHARACTERS:,}.")
        if not (column := column_for(prompt_column, row, place)):
            raise BadInput(
                f"{place}: there is no column {prompt_column!r}, only {list(row)}. "
                "Name the column of prompts with --prompt_column."
            )
        if not is_prompt(prompt := row[column]) or not str(prompt).strip():
            raise BadInput(f"{place}: the prompt is {prompt!r:.60}, not text or messages with a role and a content.")
        if column != "prompt" and "prompt" in row:
            row["original_prompt"] = row["prompt"]
        elif same_name(column, "prompt"):
            del row[column]
        row["prompt"] = [{"role": "user", "content": prompt}] if chat and isinstance(prompt, str) else prompt
    return rows


def is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(
            isinstance(each, dict) and "role" in each and isinstance(each.get("content"), str) for each in value
        )
    return isinstance(value, str)


def read_rows(source: str, prompt_column: str, subset: str | None, split: str) -> dict[str, Any]:
    path = Path(source)
    suffix = path.suffix.lower()
    if path.is_file() and suffix not in FORMATS:
        raise BadInput(f"{source} is not in a format that can be read. Give a {', '.join(FORMATS)} file.")
    if suffix in FORMATS and not path.is_file():
        raise BadInput(f"There is no file {source}.")
    if suffix in JSON:
        return read_json(path)
    if suffix in TABLES:
        return read_table(path, prompt_column)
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


def check_lengths(rows: dict[str, Any], model: str, config: Any) -> None:
    """Against the model's context, from its config and its tokenizer, so before its weights are loaded."""
    from transformers import AutoConfig, AutoTokenizer

    remote = {"trust_remote_code": getattr(config, "trust_remote_code", False)}
    try:
        limit = AutoConfig.from_pretrained(model, **remote).get_text_config().max_position_embeddings
        tokenizer = AutoTokenizer.from_pretrained(model, **remote)
    except (OSError, ValueError, AttributeError):
        return  # It has no limit, or is an adapter, or loading it will say what is wrong.
    for place, row in rows.items():
        prompt, options = row["prompt"], config.chat_template_kwargs or {}
        if isinstance(prompt, str):
            ids = tokenizer(prompt, verbose=False)["input_ids"]
        elif not tokenizer.chat_template:
            raise BadInput(f"{place}: the prompt is a chat, but the tokenizer of {model} has no chat template.")
        else:
            ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, return_dict=False, **options)
        if 0 < limit < min(len(ids), config.max_prompt_length or len(ids)) + config.max_completion_length:
            raise BadInput(
                f"{place}: the prompt has {len(ids):,} tokens. With a completion of {config.max_completion_length:,}, "
                f"that is over the model's context of {limit:,}. Lower max_completion_length, or set max_prompt_length."
            )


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
