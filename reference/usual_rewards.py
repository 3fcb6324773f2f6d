"""Rewards that many runs need. Those that compare take the right answer from the column `answer`."""

import re
from collections.abc import Callable
from typing import Any

THINKS_THEN_ANSWERS = re.compile(r"\s*<think>(?:(?!</?think>).)*</think>(?:(?!</?think>).)*", re.DOTALL)


def text_of(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def exact_match(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """1 if the completion is the answer, but for the white space around them. None where there is no answer."""
    pairs = zip(completions, answer, strict=True)
    return [None if right in (None, "") else float(text_of(own).strip() == str(right).strip()) for own, right in pairs]


def think_format(completions: list[Any], **_: Any) -> list[float]:
    """1 for one <think>...</think> at the start, and something after it."""
    texts = map(text_of, completions)
    return [
        float(bool(THINKS_THEN_ANSWERS.fullmatch(text) and text.partition("</think>")[2].strip())) for text in texts
    ]


def length_penalty(limit: int, margin: int | None = None) -> Callable[..., list[float]]:
    """DAPO's (arXiv:2503.14476): 0 up to `margin` tokens short of `limit`, and then falling to -1 at the limit."""
    room = margin or max(limit // 4, 1)

    def length(completion_ids: list[list[int]], **_: Any) -> list[float]:
        return [max(min((limit - room - len(ids)) / room, 0), -1) for ids in completion_ids]

    return length


def math_answer(completions: list[Any], answer: list[Any], **_: Any) -> list[float | None]:
    """1 if math-verify finds the final answers equal, as 1/2 and 0.5 are. None where it cannot read the right one.

    Of an answer in GSM8K's form, only what follows "####" is read.
    """
    from math_verify import parse, verify

    def read(right: Any) -> Any:
        text = "" if right is None else str(right).rpartition("####")[2].strip()
        return text and parse(text if "$" in text or "\\boxed" in text else f"${text}$")

    known = {str(right): read(right) for right in answer}
    pairs = zip(completions, (known[str(right)] for right in answer), strict=True)
    return [float(verify(right, parse(text_of(own)))) if right else None for own, right in pairs]
