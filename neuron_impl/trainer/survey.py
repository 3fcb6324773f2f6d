"""The one pass over a dataset that is made before it is used. Reading a large one takes minutes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from grpo_runtime.checkpoint.format import with_prompt
from grpo_runtime.data import check_row, is_stream

from ..rollout.prompts import PromptEncoder


@dataclass
class Survey:
    prompt_lengths: list[int] = field(default_factory=list)  # One for each bucket in use
    has_chats: bool = False  # Or templated text. A reply then stops at the end of its turn.
    checksum: int | None = None  # Of the prompts. A stream has none.


def survey(dataset: Any, name: str, encoder: PromptEncoder, stream_rows: int = 1) -> Survey:
    """Check and encode every row now, so that a bad one cannot end the run hours in. Of a stream, only the first."""
    found, is_whole = Survey(), not is_stream(dataset)

    def rows() -> Iterator[Any]:
        for index, row in enumerate(dataset if is_whole else islice(dataset, stream_rows)):
            check_row(row, index, name)
            if is_whole or not index:
                found.has_chats = found.has_chats or encoder.template.applies_to([row["prompt"]])
            if is_whole:
                found.checksum = with_prompt(found.checksum, row["prompt"])
            yield row

    found.prompt_lengths = encoder.check(rows(), name)
    return found
