"""The dataset's own answer to a prompt, and whether the prompts give theirs away."""

import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..data import text_of
from .builtin import answers_in

COLUMNS = ("answer", "ground_truth", "solution", "target", "label")
FEWEST_PROMPTS, MOST_PROMPTS = 3, 32
LONG_ANSWER = 40  # Characters. No prompt has such a text by chance.


def own_answer(row: Mapping[str, Any]) -> str | None:
    """From the first of the usual columns that has one, or from verl's `reward_model`."""
    verls = row.get("reward_model")
    cells = [*map(row.get, COLUMNS), verls.get("ground_truth") if isinstance(verls, Mapping) else None]
    return next((answer for cell in cells if not isinstance(cell, Mapping) for answer in answers_in(cell)), None)


def final_answer(answer: str) -> str:
    """GSM8K writes it after the working."""
    return answer.rpartition("####")[2].strip()


def prompt_text(prompt: Any) -> str:
    return prompt if isinstance(prompt, str) else "\n".join(text_of(message.get("content") or "") for message in prompt)


def answers_by_prompt(rows: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    return {prompt_text(row["prompt"]): answer for row in rows if row.get("prompt") and (answer := own_answer(row))}


def leak_in(answers: Mapping[str, str]) -> str:
    """A warning, if the prompts hold their own answers far more often than each other's, as they would hold choices."""

    def holds(prompt: str, answer: str) -> bool:
        return bool(re.search(rf"(?<![\w.]){re.escape(final_answer(answer))}(?!\w|\.\d)", prompt))

    leaking = [prompt for prompt, answer in answers.items() if len(answer) >= LONG_ANSWER and answer in prompt]
    if not leaking and len(answers) >= FEWEST_PROMPTS:
        own = [prompt for prompt, answer in answers.items() if holds(prompt, answer)]
        others = [holds(prompt, each) for prompt in answers for each in set(answers.values()) - {answers[prompt]}]
        if others and len(own) / len(answers) - sum(others) / len(others) > 0.7:
            leaking = own
    if not leaking:
        return ""
    return (
        f"{len(leaking)} of {len(answers)} prompts hold their own answer, such as {answers[leaking[0]][-80:]!r} in "
        f"{leaking[0][-160:]!r}. Unless the task is to find it there, the model can score by copying."
    )


@dataclass
class LeakDetector:
    """It looks at a run's first prompts, and warns once."""

    answers: dict[str, str] = field(default_factory=dict)
    is_done: bool = False

    def observe(self, rows: Iterable[Mapping[str, Any]]) -> None:
        if self.is_done:
            return
        self.answers = dict(list((self.answers | answers_by_prompt(rows)).items())[:MOST_PROMPTS])
        if warning := leak_in(self.answers):
            warnings.warn(warning, stacklevel=1)
        self.is_done = bool(warning) or len(self.answers) == MOST_PROMPTS
