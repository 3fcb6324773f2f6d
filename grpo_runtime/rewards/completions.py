"""A completion as the reward functions get it: text, or for a chat a list of one message."""

from collections.abc import Sequence
from typing import Any

from ..chat import ChatTemplate
from .prefill import PrefillFinder
from .turns import THINK, AssistantTurn, text_of


class CompletionDecoder:
    def __init__(self, tokenizer: Any, template_options: dict[str, Any] | None, parses: bool) -> None:
        """TRL's GRPO `parses` by the tokenizer's response template, and its RLOO does not."""
        self.tokenizer, self.parses = tokenizer, parses
        self.find_prefill = PrefillFinder(ChatTemplate(tokenizer, template_options))

    def __call__(
        self, prompt: Any, prompt_ids: Sequence[int], ids: Sequence[int], text: str, tools: list[Any] | None = None
    ) -> tuple[Any, AssistantTurn]:
        """The completion, and the turn that it is part of. `text` is `ids` decoded without the special tokens."""
        completion: Any = text
        if not isinstance(prompt, str):
            completion = [self.parsed(prompt_ids, ids, tools) or {"role": "assistant", "content": text}]
        prefill, generated = self.find_prefill(prompt, prompt_ids), self.with_think_tags(ids, text)
        if prefill.strip() == THINK and generated.lstrip().startswith(THINK):  # The model has repeated the tag.
            prefill = ""
        return completion, AssistantTurn(prefill, generated, text_of(completion))

    def parsed(self, prompt_ids: Sequence[int], ids: Sequence[int], tools: list[Any] | None) -> dict[str, Any] | None:
        """None if the reply does not fit the template. A model that is learning writes many such."""
        if not self.parses or getattr(self.tokenizer, "response_template", None) is None:
            return None
        typed = {"tools": tools} if tools else {}  # Their schemas tell a number from a string of digits.
        try:
            message = self.tokenizer.parse_response(list(ids), prefix=list(prompt_ids), **typed)
        except (ValueError, TypeError):
            return None
        for call in message.get("tool_calls") or ():  # A reward model's chat template fails on half a call.
            match call:
                case {"function": {"name": str()} as function} | ({"name": str()} as function):
                    function["arguments"] = {} if function.get("arguments") is None else function["arguments"]
                case _:
                    return None
        content = message.get("content") or ""
        if isinstance(content, str):  # A template whose content has no closing marker leaves the EOS in it.
            content = content.removesuffix(self.tokenizer.eos_token or "")
        return message | {"content": content}

    def with_think_tags(self, ids: Sequence[int], text: str) -> str:
        """They are not in `text` if they are special tokens."""
        if self.tokenizer.decode(ids).count("think>") == text.count("think>"):
            return text
        return self.tokenizer.decode([token for token in ids if token not in self.find_prefill.control_tokens])
