"""Matching a file's columns to the names that the prompt and the reward functions go by."""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

from .errors import BadInput

MOST_ROW_CHARACTERS = 1_000_000
GIVEN_BY_THE_TRAINER = ("prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra")


def same_name(one: str, other: str) -> bool:
    """But for case, and for spaces and hyphens."""
    first, second = (re.sub(r"[\s_-]+", "_", name.strip().casefold()) for name in (one, other))
    return first == second


def column_for(name: str, row: dict[str, Any], where: str) -> str | None:
    found = [name] if name in row else [column for column in row if same_name(column, name)]
    if len(found) > 1:
        raise BadInput(f"{where}: both {found[0]!r} and {found[1]!r} could be the column {name!r}. Rename one.")
    return found[0] if found else None


def give_rewards_their_columns(rows: list[dict[str, Any]], rewards: Sequence[Callable[..., Any]], source: str) -> None:
    for reward in filter(callable, rewards):
        for name, parameter in inspect.signature(reward).parameters.items():
            if name in GIVEN_BY_THE_TRAINER or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            for row in rows:
                if column := column_for(name, row, source):
                    row[name] = row[column]
            if parameter.default is parameter.empty and not any(name in row for row in rows):
                raise BadInput(
                    f"The reward {getattr(reward, '__name__', reward)} takes {name!r}, but {source} has no such "
                    f"column, only {list(rows[0])}."
                )
