"""Putting a chat through its template, and warning where the result may not be what its author meant."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from .data import text_of

CONTINUE = "continue_final_message"  # transformers' own argument, which a user sets in chat_template_kwargs
CONTINUED = (
    "ends on an assistant's turn, which the model will continue, where TRL would close it and open another. If that "
    "turn is the answer, move it to a column. Otherwise confirm this with "
    f"""chat_template_kwargs={{"{CONTINUE}": True}}, or set that to False to do as TRL does."""
)
CALL_CLOSED = (
    "ends on an assistant's turn with tool_calls, which cannot be continued. It is closed, and another is opened. Add "
    "the tool's result, or if the call is the answer, move it to a column."
)
TEMPLATED_TWICE = (
    "has a message that is already in the form of the chat template, which will be applied to it again. Give such "
    "text as the prompt itself, and to grpo-train without --chat."
)
LEFT_OUT = "has a message that the chat template leaves out. Check its role, which is usually 'system' or 'user'."
EMPTY = "has only empty messages."
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")


def has_bos(text: str, *tokens: str | None) -> bool:
    """Whether it begins with one of `tokens`, as templated text does. The tokenizer is then not to add a second."""
    return any(token and text.startswith(token) for token in tokens)


def ends_on_assistant(prompt: Any) -> bool:
    return not isinstance(prompt, str) and prompt[-1]["role"] == "assistant"


def template_arguments(chat: list[Any], options: dict[str, Any] | None) -> dict[str, Any]:
    """What `apply_chat_template` takes to make a prompt of `chat`. `options` is `chat_template_kwargs`."""
    continues = ends_on_assistant(chat) and not chat[-1].get("tool_calls") and (options or {}).get(CONTINUE, True)
    return {"add_generation_prompt": not continues, **(options or {}), CONTINUE: continues}


@dataclass
class ChatTemplate:
    tokenizer: Any
    options: dict[str, Any] | None
    warned: set[str] = field(default_factory=set)

    def warn_of(self, prompt: Any, where: str) -> None:
        """Each warning is given once, at the first prompt it fits. A chat that would lose a field is refused."""
        if isinstance(prompt, str):
            return
        if dropped := self.dropped_fields(prompt):
            raise ValueError(
                f"{where} ends on an assistant's turn, and continuing it would drop its {dropped[0]!r}. Leave that "
                f"out, or change {CONTINUE} in chat_template_kwargs: False closes the turn."
            )
        parts = (part["text"] for each in prompt if isinstance(each["content"], list) for part in each["content"])
        if any(repr(text) in self.render(prompt) or text.strip() not in self.render(prompt) for text in parts):
            raise ValueError(f"{where} has a list of parts as a 'content', and this chat template takes only a string.")
        options, calls = self.options or {}, prompt[-1].get("tool_calls")
        found = {
            CONTINUED: ends_on_assistant(prompt) and not calls and CONTINUE not in options,
            CALL_CLOSED: ends_on_assistant(prompt) and calls and options.get(CONTINUE, True),
            TEMPLATED_TWICE: any(
                self.is_templated(text_of(each["content"])) for each in prompt if each["role"] != "assistant"
            ),
            LEFT_OUT: any(
                each["role"] not in USUAL_ROLES and text_of(each["content"]).strip() not in self.render(prompt)
                for each in prompt
            ),
            EMPTY: not any(text_of(each["content"]).strip() for each in prompt),
        }
        for warning, applies in found.items():
            if applies and warning not in self.warned:
                self.warned.add(warning)
                warnings.warn(f"{where} {warning} The prompt ends {self.render(prompt)[-80:]!r}.", stacklevel=1)

    def dropped_fields(self, chat: list[Any]) -> list[str]:
        """Those of the last turn that the template writes after the one that is continued, where the prompt is cut."""
        if not (continues := template_arguments(chat, self.options)[CONTINUE]):
            return []

        def shows(name: str, **arguments: Any) -> bool:
            without = {"content": ""} | {key: value for key, value in chat[-1].items() if key != name}
            return self.render([*chat[:-1], without], **arguments) != self.render(chat, **arguments)

        continued = continues if isinstance(continues, str) else "content"
        others = [name for name, value in chat[-1].items() if value and name not in ("role", continued)]
        return [name for name in others if not shows(name) and shows(name, continue_final_message=False)]

    def render(self, chat: list[Any], **arguments: Any) -> str:
        arguments = template_arguments(chat, self.options) | arguments
        return self.tokenizer.apply_chat_template(chat, tokenize=False, **arguments)

    def applies_to(self, prompts: Iterable[Any]) -> bool:
        """Whether any is a chat or templated text. A reply then stops at the end of its turn."""
        return any(not isinstance(prompt, str) or self.is_templated(prompt) for prompt in prompts)

    def is_templated(self, text: str) -> bool:
        """Whether it begins with one of the template's markers, or ends as the template ends a user's turn."""
        markers, endings = self.user_turn_delimiters
        text = text.strip().removeprefix(self.tokenizer.bos_token or "").lstrip()  # Plain text may have a BOS too.
        return text.startswith(markers) or text.endswith(endings)

    @cached_property
    def user_turn_delimiters(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The added tokens that the template writes before a user's words, and the text that it writes after them."""
        if not self.tokenizer.chat_template:
            return (), ()
        try:
            text = self.render([{"role": "user", "content": "WORDS"}])
        except (TemplateError, TypeError, ValueError):  # It wants more than a user's words, or a name to pick it by.
            return (), ()
        before, _, after = map(str.strip, text.rpartition("WORDS"))
        markers = tuple(token for token in self.tokenizer.get_added_vocab() if token in before)
        return markers, (after,) if after else ()
