"""The assistant's whole turn, of which a completion may be only a part, and where in it the answer is."""

import warnings
from typing import Any, NamedTuple

THINK, END_THINK = "<think>", "</think>"
TURNS_KEYWORD = "assistant_turns"
EDITED = (
    f"A built-in reward got other completions than `{TURNS_KEYWORD}` describes, so it grades them as given, without "
    f"their prefill or any think tag that decoding took out. Leave `{TURNS_KEYWORD}` out of the call to confirm this."
)


class AssistantTurn(NamedTuple):
    prefill: str  # Its start, which is in the prompt
    generated: str  # The rest, with its think tags even if they are special tokens
    content: str  # The text in `completions`

    @property
    def text(self) -> str:
        return self.prefill + self.generated

    def answer_parts(self) -> tuple[str, str]:
        """What follows the reasoning, in the prefill and after it. A turn that is cut off inside it has no answer."""
        text, prefill = self.text, self.prefill
        if text.rfind(THINK) > text.rfind(END_THINK):
            return "", ""
        if END_THINK in text:
            start = text.rindex(END_THINK) + len(END_THINK)
            return prefill[start:], text[max(start, len(prefill)) :]
        if self.content == self.generated:
            return prefill, self.generated
        # A response template has parsed it, along with the prefill.
        prefill = prefill.strip() if self.content.startswith(prefill.strip()) else ""
        return prefill, self.content.removeprefix(prefill)


def text_of(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def has_think_tag(text: str) -> bool:
    return THINK in text or END_THINK in text


def adds_to_completions(turns: list[AssistantTurn]) -> bool:
    return any(turn.text != turn.content for turn in turns)


def turns_of(completions: list[Any], given: Any) -> list[AssistantTurn]:
    """`given` is the keyword's value: it may be missing or a dataset's column, or the caller may have edited a text."""
    alone = [AssistantTurn("", text, text) for text in map(text_of, completions)]
    if not isinstance(given, list) or not all(isinstance(turn, AssistantTurn) for turn in given):
        return alone
    if [str(turn.content).strip() for turn in given] == [str(turn.content).strip() for turn in alone]:
        return given
    if adds_to_completions(given):
        warnings.warn(EDITED, stacklevel=1)
    return alone
