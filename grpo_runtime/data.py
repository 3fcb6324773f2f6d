"""Checking a dataset, and reading one that is a stream."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

SURROGATE = re.compile("[\ud800-\udfff]")


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, Iterable) and not hasattr(dataset, "__len__")


def check_training_set(dataset: Any, prompts_per_rollout: int, max_steps: int) -> None:
    """Of the rows, only the first is read."""
    if not is_stream(dataset):
        check_dataset(dataset, prompts_per_rollout)
    elif isinstance(dataset, Iterator):
        raise ValueError("train_dataset can be read only once. Pass a list, or a datasets.IterableDataset.")
    elif max_steps < 1:
        raise ValueError("train_dataset is a stream, which has no length to count epochs by. Set max_steps.")
    else:
        first_row(dataset)


def check_dataset(dataset: Any, prompts_per_rollout: int, name: str = "train_dataset") -> None:
    if isinstance(dataset, dict):
        raise ValueError(f"{name} is a dict with the keys {list(dataset)}. Pass one split, or a list of rows.")
    if dataset is None or isinstance(dataset, str) or not hasattr(dataset, "__len__"):
        raise ValueError(f"{name} must be a datasets.Dataset or a list of rows, not {type(dataset).__name__}.")
    check_count(len(dataset), prompts_per_rollout, name)
    check_row(next(iter(dataset)), 0, name)


def stream_batches(dataset: Any, size: int, shuffle: bool, seed: int) -> Iterator[list[dict[str, Any]]]:
    """Batches of rows without end, each checked as it comes. `datasets` shuffles a stream through a buffer."""
    if shuffle and not hasattr(dataset, "shuffle"):
        raise ValueError(f"A {type(dataset).__name__} cannot be shuffled. Set shuffle_dataset=False.")
    epoch = 0
    while True:
        batch, count = [], 0
        for count, row in enumerate(dataset.shuffle(seed=seed + epoch) if shuffle else dataset, 1):
            check_row(row, count - 1, "train_dataset")
            batch.append(row)
            if len(batch) == size:
                yield batch
                batch = []
        check_count(count, size, "train_dataset")
        epoch += 1


def first_row(dataset: Any) -> dict[str, Any]:
    return next(stream_batches(dataset, 1, shuffle=False, seed=0))[0]


def known_prompts(dataset: Any) -> Iterator[Any]:
    """Those that can be read before the run: all, or the first of a stream."""
    return (row["prompt"] for row in ([first_row(dataset)] if is_stream(dataset) else dataset))


def check_count(rows: int, prompts_per_rollout: int, name: str) -> None:
    if rows == 0:
        raise ValueError(f"{name} is empty. Give it rows with a 'prompt' column, and check any filter applied to it.")
    if rows < prompts_per_rollout:
        raise ValueError(
            f"{name} has {rows} rows, but one rollout takes {prompts_per_rollout} prompts. "
            "Add rows, or lower per_device_train_batch_size or gradient_accumulation_steps."
        )


def check_row(row: Any, index: int, name: str) -> None:
    if not isinstance(row, dict) or "prompt" not in row:
        found = f"its columns are {list(row)}" if isinstance(row, dict) else f"it is a {type(row).__name__}"
        raise ValueError(f"Row {index} of {name} has no 'prompt' column ({found}). Put the prompts in 'prompt'.")
    for column in ("image", "images"):
        if row.get(column) is not None:
            raise ValueError(f"Row {index} of {name} has an {column!r} column, but only text is supported. Drop it.")
    if not is_prompt(row["prompt"]):
        raise ValueError(
            f"Row {index} of {name} has the prompt {row['prompt']!r:.200}. A prompt is a non-empty string, "
            "or a list of messages with a 'role' and a text 'content'."
        )
    check_characters(row["prompt"], f"Row {index} of {name}")


def check_characters(prompt: Any, where: str) -> None:
    """A tokenizer would refuse it with a TypeError, which names neither the row nor the cause."""
    if isinstance(prompt, dict | list):
        for part in prompt.values() if isinstance(prompt, dict) else prompt:
            check_characters(part, where)
    elif isinstance(prompt, str) and (half := SURROGATE.search(prompt)):
        raise ValueError(
            f"{where}: the prompt has {half[0]!a} after {prompt[: half.start()][-20:]!r}. That is half of a surrogate "
            "pair, as when text is cut in the middle of an emoji. Remove it, or restore the other half."
        )


def is_text_parts(content: Any) -> bool:
    """As the chats of multimodal models have their text."""
    return isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str) for part in content
    )


def text_of(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(
            isinstance(message, dict)
            and "role" in message
            and (isinstance(message.get("content"), str) or is_text_parts(message.get("content")))
            for message in value
        )
    return isinstance(value, str) and bool(value)
