"""Finding the start of the assistant's turn at the end of a prompt."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ..chat import CONTINUE, ChatTemplate, template_arguments
from ..data import text_of
from .turns import END_THINK, THINK, has_think_tag

EMPTY_REASONING = re.compile(r"\A\s*(<think>\s*</think>\s*)?")  # As a template writes it to turn thinking off
ASSISTANT_SPEAKS = re.compile(r"assistant(\W*|:.*\n\s*)\Z", re.IGNORECASE)
MID_SENTENCE = re.compile(r"\w[ \t]*\Z")
CHOICES = {
    True: "opening the reasoning, so a reply without </think> has no answer. To confirm this, write 'Assistant:' "
    "before the tag. If it is part of an instruction, put it inside a sentence.",
    False: "part of an instruction, so a reply needs no </think>. To confirm this, put a full stop after the tag. If "
    "it opens the reasoning, write 'Assistant:' before it.",
}


@dataclass
class PrefillFinder:
    template: ChatTemplate
    warned: set[bool] = field(default_factory=set)

    def __call__(self, prompt: Any, prompt_ids: Sequence[int]) -> str:
        is_chat = not isinstance(prompt, str)
        continued = is_chat and template_arguments(prompt, self.template.options)[CONTINUE]
        if continued in (True, "content"):
            return text_of(prompt[-1]["content"])
        text = self.template.tokenizer.decode(prompt_ids)
        has_turns = is_chat or any(map(self.template.is_templated, (prompt, text)))
        if has_turns and self.assistant_header and self.assistant_header in text:
            turn = text.rpartition(self.assistant_header)[2]
            if not any(token in turn for token in self.control_tokens.values()):  # Or another turn follows that one.
                return EMPTY_REASONING.sub("", turn)
        before, tag, after = text.rpartition(THINK)
        if not tag or END_THINK in after or any(token in after for token in self.control_tokens.values()):
            return ""
        is_opened = (continued or not after.strip()) if is_chat else self.opens_reasoning(before, after)
        return tag + after if is_opened else ""

    def opens_reasoning(self, before: str, after: str) -> bool:
        """Of an unclosed <think> in plain text, which an instruction may only mention."""
        if ASSISTANT_SPEAKS.search(before):
            return True
        if after.strip() and not (before.endswith("\n") and after.startswith("\n")):
            return False
        opens = not MID_SENTENCE.search(before)
        if opens not in self.warned:
            self.warned.add(opens)
            found = f"A plain prompt ends {(before + THINK + after)[-80:]!r}, with an unclosed {THINK}."
            warnings.warn(f"{found} The built-in rewards take it as {CHOICES[opens]}", stacklevel=1)
        return opens

    @cached_property
    def assistant_header(self) -> str:
        """What the chat template writes between a user's words and the reply, short of any think tag."""
        _, endings = self.template.user_turn_delimiters
        return "".join(endings).partition(THINK)[0].strip()

    @cached_property
    def control_tokens(self) -> dict[int, str]:
        """The special tokens but for the think tags, by id."""
        added = self.template.tokenizer.added_tokens_decoder.items()
        return {token: each.content for token, each in added if each.special and not has_think_tag(each.content)}
