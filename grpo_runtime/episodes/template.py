"""Making sure that a tokenizer can write tool calls, parse them, and go on from a tool's answer."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from jinja2 import TemplateError

from ..chat import EMPTY, ChatTemplate
from .environments import Environments

CALL = {"type": "function", "function": {"name": "NAME", "arguments": {"KEY": "VALUE"}}}
CALLING = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": [CALL]}]
ANSWERED = [*CALLING, {"role": "tool", "name": "NAME", "content": "RESULT"}]


def template_for(tokenizer: Any, options: dict[str, Any] | None, environments: Environments | None) -> ChatTemplate:
    """`options` is `chat_template_kwargs`."""
    if environments and environments.has_tools:
        options = options_for_tools(tokenizer, options)
    # An environment may have yet to fill a prompt.
    return ChatTemplate(tokenizer, options, warned={EMPTY} if environments and environments.factories else set())


def options_for_tools(tokenizer: Any, options: dict[str, Any] | None) -> dict[str, Any]:
    """The result may name another template, which is used but never saved.

    TRL knows the public models' templates, so it is asked where the tokenizer lacks something, if it is installed.
    """
    options = dict(options or {})
    try:
        text = tokenizer.apply_chat_template(ANSWERED, tokenize=False, **options)
    except (TemplateError, TypeError, ValueError):
        text = ""
    if not all(word in text for word in ("NAME", "KEY", "VALUE", "RESULT")):
        raise ValueError(
            "The tokenizer's chat template does not write an assistant's tool_calls and a tool's answer, so it cannot "
            "be used with tools. Give it one that does."
        )
    if getattr(tokenizer, "response_template", None) is None:
        from_trl("add_response_schema", tokenizer, "has no response_template, by which tool calls are parsed. Set one")
    if not keeps_prefix(tokenizer, options):
        problem = "has a chat template that rewrites a turn once a tool has answered. Give it one that only appends"
        options["chat_template"] = from_trl("get_training_chat_template", tokenizer, problem)
    return options


def keeps_prefix(tokenizer: Any, options: dict[str, Any]) -> bool:
    before, after = (tokenizer.apply_chat_template(chat, tokenize=False, **options) for chat in (CALLING, ANSWERED))
    return after.startswith(before.rstrip())


def from_trl(function: str, tokenizer: Any, problem: str) -> Any:
    if not find_spec("trl"):
        raise ValueError(f"The tokenizer {problem}, or install TRL, which has one for most public models.")
    try:
        return getattr(import_module("trl.chat_template_utils"), function)(tokenizer)
    except (AttributeError, ImportError, ValueError) as error:
        raise ValueError(f"The tokenizer {problem}. TRL has none for this model.") from error
