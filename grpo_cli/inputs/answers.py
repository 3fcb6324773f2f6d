"""Checking the right answers of a built-in reward, which reads `answer`, or else verl's `reward_model`."""

import inspect
import re
import warnings
from functools import partial
from typing import Any

from grpo_runtime.rewards.builtin import answers_in, exact_match, math_answer, right_answers

from ..errors import BadInput
from .literals import STRING, is_table, read_literal

FLAT_GROUND_TRUTH = "reward_model.ground_truth"
# As JSON, Python or numpy writes it, the last with no commas. The + keeps a long number from being split.
LIST_OF_ANSWERS = re.compile(rf"\[\s*(?:(?:{STRING}|-?\d[\d.e+-]*+|None|null)[\s,]*+)*+\]")


def reads_answers(reward: Any) -> bool:
    """Whether it is such a reward, also under `functools.wraps` or in a `partial` that does not give the answers."""
    reward = inspect.unwrap(reward)
    if isinstance(reward, partial):
        return not reward.keywords.keys() & {"answer", "reward_model"} and reads_answers(reward.func)
    return reward in (exact_match, math_answer)


def read_answers(rows: dict[str, dict[str, Any]], title: str, source: str) -> dict[str, list[str] | None]:
    """By location, as the reward will find them."""
    answers, as_text = {}, []
    has_column = any("answer" in row for row in rows.values())
    for location, row in rows.items():
        cell = row.get("answer")
        if not answers_in(cell):
            cell = row.get(FLAT_GROUND_TRUTH)
            restore_reward_model(row)
        if is_table(source) and spells_out_answers(cell):
            as_text.append((location, cell))
        try:
            own = [row.get("answer")] if has_column else None
            answers[location] = right_answers(own, [row.get("reward_model")])[0] or None
        except ValueError as error:
            raise BadInput(f"{location}: {error}.") from error
    if not has_column and not any("reward_model" in row for row in rows.values()):
        raise BadInput(
            f"The reward {title} takes 'answer', or verl's {FLAT_GROUND_TRUTH!r}, but {source} has no such column, "
            f"only {list(next(iter(rows.values())))}."
        )
    if as_text:
        warnings.warn(
            f"{as_text[0][0]}: the reward {title} takes {as_text[0][1]!r:.60} as the text of one answer, since a "
            f"table's cell is text. That is so in {len(as_text)} of {len(rows)} rows. If it is a list of right "
            "answers, give the data as JSONL or Parquet.",
            stacklevel=1,
        )
    return answers


def spells_out_answers(cell: Any) -> bool:
    """Only its author knows whether "[1, 2]" is two answers or an interval."""
    if not isinstance(cell, str):
        return False
    found = read_literal(cell) if cell.startswith("{") else None
    return bool(LIST_OF_ANSWERS.fullmatch(cell.strip())) or (isinstance(found, dict) and "target" in found)


def restore_reward_model(row: dict[str, Any]) -> None:
    """A table holds verl's dict as text, or has a column for each of its keys."""
    if isinstance(text := row.get("reward_model"), str):
        if isinstance(found := read_literal(text), dict):
            row["reward_model"] = found
        elif not text.strip():
            row["reward_model"] = None
    elif FLAT_GROUND_TRUTH in row:
        row.setdefault("reward_model", {"ground_truth": row[FLAT_GROUND_TRUTH]})
