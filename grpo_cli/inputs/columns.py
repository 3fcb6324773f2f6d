"""Matching a file's columns to the names that the prompt and the reward functions go by."""

import inspect
import re
import warnings
from collections.abc import Sequence
from typing import Any

from ..errors import BadInput
from .answers import read_answers, reads_answers

Rows = dict[str, dict[str, Any]]  # By location, such as "data.csv, line 2", for error messages

MAX_ROW_CHARACTERS = 1_000_000
GIVEN_BY_THE_TRAINER = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_metric",
    "log_extra",
    "assistant_turns",
)


def same_name(one: str, other: str) -> bool:
    """But for case, and for spaces and hyphens."""
    first, second = (re.sub(r"[\s_-]+", "_", name.strip().casefold()) for name in (one, other))
    return first == second


def find_column(name: str, row: dict[str, Any], location: str) -> str | None:
    found = [name] if name in row else [column for column in row if same_name(column, name)]
    if len(found) > 1:
        raise BadInput(f"{location}: both {found[0]!r} and {found[1]!r} could be the column {name!r}. Rename one.")
    return found[0] if found else None


def match_reward_columns(rows: Rows, rewards: Sequence[Any], source: str) -> None:
    """Give each row the columns that a reward takes by name, under the reward's spelling."""
    for reward in filter(callable, rewards):
        title, parameters = getattr(reward, "__name__", str(reward)), inspect.signature(reward).parameters.values()
        if not any(each.kind is each.VAR_KEYWORD for each in parameters):
            raise BadInput(f"The reward {title} must take **kwargs, as it is given every column and more.")
        for parameter in parameters:
            name = parameter.name
            if name in GIVEN_BY_THE_TRAINER or parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                continue
            if name in ("prompt", "completion"):
                raise BadInput(f"The reward {title} takes {name!r}, but is given lists, by the name '{name}s'.")
            for location, row in rows.items():
                if column := find_column(name, row, location):
                    row[name] = row[column]
            if parameter.default is not parameter.empty:
                continue
            if not any(name in row for row in rows.values()):
                columns = list(next(iter(rows.values())))
                raise BadInput(f"The reward {title} takes {name!r}, but {source} has no such column, only {columns}.")
            warn_of_blanks({location: row.get(name) for location, row in rows.items()}, name, title)
        if reads_answers(reward):
            warn_of_blanks(read_answers(rows, title, source), "answer", title)


def warn_of_blanks(values: dict[str, Any], name: str, title: str) -> None:
    if blank := [location for location, value in values.items() if value in (None, "")]:
        warnings.warn(
            f"{blank[0]}: there is no {name!r} for the reward {title}. That is so in {len(blank)} of "
            f"{len(values)} rows.",
            stacklevel=1,
        )
