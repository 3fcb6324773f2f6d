"""Where a completion ends: on a stop token, or on the token that completes a stop string."""

from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StopStrings:
    strings: Sequence[str] = ()
    tokenizer: Any = None

    def are_in(self, tokens: Sequence[int]) -> bool:
        text = self.tokenizer.decode(tokens) if self.strings else ""
        return any(string in text for string in self.strings)

    def end_in(self, tokens: Sequence[int]) -> int | None:
        """A string may span tokens, and end inside one, so it is looked for in the text."""
        if not self.are_in(tokens):
            return None
        return bisect_left(range(len(tokens)), True, key=lambda length: self.are_in(tokens[:length]))


def end_of(tokens: Sequence[int], stop_ids: Collection[int], stop_strings: StopStrings) -> int | None:
    """The length of the completion that `tokens` begin with, if it has ended."""
    end = next((length for length, token in enumerate(tokens, 1) if token in stop_ids), None)
    return stop_strings.end_in(tokens[:end]) or end
