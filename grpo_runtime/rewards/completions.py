"""A completion as the reward functions get it: text, or for a chat a list of one message."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..chat import CONTINUE, template_arguments

THINK, END_THINK = "<think>", "</think>"
PROMPT_TAIL = 16  # Tokens, enough for the tag byte by byte and the white space after it


class Content(str):
    """Text that is not all of a reply: the prompt has its start, or decoding or parsing has taken its think tags.

    `whole` is all of it. It goes with the text, so it also reaches a built-in reward that another calls.
    """

    whole: str


def text_of(completion: Any) -> str:
    return completion if isinstance(completion, str) else completion[-1]["content"]


def whole_of(completion: Any) -> str:
    text = text_of(completion)
    return text.whole if isinstance(text, Content) else text


def has_think_tag(text: str) -> bool:
    return THINK in text or END_THINK in text


def final_text(completion: Any) -> str:
    """What follows the reasoning. A reply that is cut off inside it has given no answer."""
    if not has_think_tag(whole := whole_of(completion)):
        return text_of(completion)
    return "" if whole.rfind(THINK) > whole.rfind(END_THINK) else whole.rpartition(END_THINK)[2]


@dataclass
class CompletionDecoder:
    tokenizer: Any
    template_options: dict[str, Any] | None
    parses: bool  # TRL's GRPO applies the tokenizer's response template, and its RLOO does not.

    def __call__(self, prompt: Any, prompt_ids: Sequence[int], ids: Sequence[int], text: str) -> Any:
        """`text` is `ids` decoded without the special tokens."""
        reply, prefill = self.with_think_tags(ids, text), self.prefill(prompt)
        whole = (prefill or self.opening_tag(prompt_ids, reply)) + reply

        def with_whole(content: Any) -> Any:
            if isinstance(content, str) and content != whole and (prefill or has_think_tag(whole)):
                content = Content(content)
                content.whole = whole
            return content

        if isinstance(prompt, str):
            return with_whole(text)
        message = self.parsed(prompt_ids, ids) or {"role": "assistant", "content": text}
        return [message | {"content": with_whole(message["content"])}]

    def parsed(self, prompt_ids: Sequence[int], ids: Sequence[int]) -> dict[str, Any] | None:
        """None if the reply does not fit the template. A model that is learning writes many such."""
        if not self.parses or getattr(self.tokenizer, "response_template", None) is None:
            return None
        try:
            message = self.tokenizer.parse_response(list(ids), prefix=list(prompt_ids))
        except (ValueError, TypeError):
            return None
        content, calls = message.get("content") or "", message.get("tool_calls")
        message["content"] = (
            content.removesuffix(self.tokenizer.eos_token or "") if isinstance(content, str) else content
        )
        is_valid = calls is None or (isinstance(calls, list) and all(map(complete_tool_call, calls)))
        return message if is_valid else None

    def prefill(self, prompt: Any) -> str:
        """The start of the reply, if a chat ends on it."""
        continues = not isinstance(prompt, str) and template_arguments(prompt, self.template_options)[CONTINUE]
        content = prompt[-1]["content"] if continues else ""
        return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)

    def opening_tag(self, prompt_ids: Sequence[int], reply: str) -> str:
        """Only at the very end of a prompt does the tag open the reasoning. Earlier, it is part of an instruction."""
        is_opened = self.tokenizer.decode(prompt_ids[-PROMPT_TAIL:]).rstrip().endswith(THINK)
        return THINK if is_opened and not reply.lstrip().startswith(THINK) else ""

    def with_think_tags(self, ids: Sequence[int], text: str) -> str:
        """They are not in `text` if they are special tokens."""
        if self.tokenizer.decode(ids).count("think>") == text.count("think>"):
            return text
        return self.tokenizer.decode([token for token in ids if token not in self.hidden_ids])

    @cached_property
    def hidden_ids(self) -> frozenset[int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return frozenset(token for token, each in added if each.special and not has_think_tag(each.content))


def complete_tool_call(call: Any) -> bool:
    """Whether it names a function. One that has no arguments is given empty ones, as chat templates need them."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        return False
    if function.get("arguments") is None:
        function["arguments"] = {}
    return True
