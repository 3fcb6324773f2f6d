"""Reward functions for the examples. Each column of the dataset arrives as a keyword, one entry per completion."""

import re
from typing import Any

NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")


def text_of(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[0]["content"]


def numbers_in(text: str) -> list[float]:
    return [float(number.replace(",", "")) for number in NUMBER.findall(text)]


def final_number(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """1 if the last number of the completion is the last of the answer, as in GSM8K."""
    pairs = zip(completions, answer, strict=True)
    return [float(numbers_in(text_of(completion))[-1:] == numbers_in(str(right))[-1:]) for completion, right in pairs]


def near_number(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """Partial credit of up to 1, for a last number that is near the answer's."""
    rewards = []
    for completion, right in zip(completions, answer, strict=True):
        found, expected = numbers_in(text_of(completion))[-1:], numbers_in(str(right))[-1]
        rewards.append(1 / (1 + abs(found[0] - expected) / (1 + abs(expected))) if found else 0.0)
    return rewards


def bare_answer(completions: list[Any], answer: list[str], **_: Any) -> list[float]:
    """1 for a first line that is just the answer, and 0.2 for starting with it."""
    rewards = []
    for completion, right in zip(completions, answer, strict=True):
        line = text_of(completion).strip().partition("\n")[0].strip()
        rewards.append(float(line == right) + 0.2 * bool(re.match(rf"{right}(?!\d)", line)))
    return rewards
