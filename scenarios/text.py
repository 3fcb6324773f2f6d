"""Text as users have it: the vocabulary of a byte-level BPE tokenizer, its chat template, and prompts."""

import random
from dataclasses import dataclass
from typing import Any

# The first six have the ids that the word-level tokenizer gives to their like.
CONTROL_TOKENS = (
    *("<|pad|>", "<|begin|>", "<|endoftext|>", "<|end|>", "<|user|>", "<|assistant|>", "<|system|>", "<|tool|>"),
)
THINK_TAGS = ("<think>", "</think>")
THINK, END_THINK = len(CONTROL_TOKENS), len(CONTROL_TOKENS) + 1

WORDS = ("the", "then", "sum", "of", "and", "is", "it", "so", "we", "add", "ten", "two", "one", "not", "to", "in")
# A word is built from the left, with and without a space before it, so each has several spellings.
MERGES = tuple(
    dict.fromkeys(
        (text[:end], text[end]) for word in WORDS for text in (f" {word}", word) for end in range(1, len(text))
    )
)
SIZE = len(CONTROL_TOKENS) + len(THINK_TAGS) + 256 + len(MERGES)
PADDED_SIZE = SIZE + 37  # As a model's is, to suit its hardware

# What replies are made of: words, letters that would merge, whitespace, and the two bytes of "é" apart
REPLY_PIECES: tuple[bytes, ...] = (
    *(f" {word}".encode() for word in WORDS),
    *(b"the", b"to", b"th", *(letter.encode() for letter in "theonsiIT017.,?'-")),
    *(b" ", b" ", b" ", b" ", b"\n", b"\n", b"\n", b"\t", b"\xc3", b"\xa9"),
)
PROMPT_WORDS = (*WORDS, *WORDS, "The", "²", "3.5", ",", ".", "\n", "", "é", "两", "{x}")

CHAT_TEMPLATE = """\
{{- bos_token }}
{%- if messages[0].role != "system" %}{{ "<|system|>\\nadd it<|end|>\\n" }}{% endif %}
{%- if reasoning_effort is defined %}{{ "<|system|>\\n" + reasoning_effort + "<|end|>\\n" }}{% endif %}
{%- for message in messages %}
    {{- "<|" + message.role + "|>\\n" }}
    {%- if loop.last and message.reasoning_content %}
        {{- "<think>" + message.reasoning_content + "</think>" }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}{{ call.function.name + call.function.arguments | tojson }}{% endfor %}
    {{- "<|end|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- "<|assistant|>\\n" }}
    {%- if enable_thinking is false %}{{ "<think></think>\\n" }}{% else %}{{ "OPENING" }}{% endif %}
{%- endif %}"""
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|assistant|>\n",
    "fields": {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "content": {"close_pattern": r"<\|end\|>|<\|endoftext\|>", "content": "text"},
    },
}
WRITTEN_CALL = '"[" + call.function.name + call.function.arguments | tojson + "]"'
LISTED_TOOLS = '{%- for tool in tools or [] %}{{ "<|system|>\\n" + tool.function.name + "<|end|>\\n" }}{% endfor %}'
PARSED_CALLS = {
    "open_pattern": r"\[(?P<name>\w+)",
    "close": "]",
    "repeats": True,
    "content": "json",
    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
}


@dataclass(frozen=True)
class Tokenizer:
    has_pad: bool = True
    padding_side: str = "right"
    thinking: str = ""  # Replies reason in think tags that are "text" or "special", or that the template "opens".
    parses: bool = False  # It has a response template.
    calls_tools: bool = False  # Its templates list the tools, and write and parse a call as [name{...}].

    @property
    def chat_template(self) -> str:
        template = CHAT_TEMPLATE.replace("OPENING", "<think>\\n" if self.thinking == "opens" else "")
        if not self.calls_tools:
            return template
        template = template.replace("call.function.name + call.function.arguments | tojson", WRITTEN_CALL)
        return template.replace("{%- for message in messages %}", f"{LISTED_TOOLS}\n{{%- for message in messages %}}")

    @property
    def response_template(self) -> dict[str, Any]:
        fields: Any = RESPONSE_TEMPLATE["fields"]
        if not self.calls_tools:
            return RESPONSE_TEMPLATE
        content = fields["content"] | {"content_args": {"strip": False}}
        return RESPONSE_TEMPLATE | {"fields": fields | {"tool_calls": PARSED_CALLS, "content": content}}

    @staticmethod
    def text_after_calls(answers: list[str]) -> str:
        """From the token that ends the turn, up to the next reply."""
        return "\n" + "".join(f"<|tool|>\n{answer}<|end|>\n" for answer in answers) + "<|assistant|>\n"


def drawn(seed: str, among: Any, count: int) -> list[Any]:
    # random() is the one method whose stream Python keeps the same between versions.
    generator = random.Random(seed)
    return [among[int(generator.random() * len(among))] for _ in range(count)]


def prompt_of(kind: str, seed: str, index: int, words: int) -> str | list[dict[str, Any]]:
    """Some begin or end with whitespace, and each ends on its own number."""

    def message(role: str, count: int, **fields: Any) -> dict[str, Any]:
        return {"role": role, "content": " ".join(drawn(f"{seed} {role}", PROMPT_WORDS, count)), **fields}

    text = ("", " ", "\n")[index % 3] + " ".join([*drawn(seed, PROMPT_WORDS, words), str(index)])
    text += ("\n", " ", "", "")[index % 4]
    question, earlier = {"role": "user", "content": text}, message("user", 2)
    call = {"type": "function", "function": {"name": "add", "arguments": {"to": index}}}
    chats = {
        "user": [question],
        "system": [message("system", 3), question] if index % 3 < 2 else [question],
        "history": [message("system", 1), earlier, message("assistant", 3, reasoning_content="so"), question],
        "tools": [question, message("assistant", 1, tool_calls=[call]), message("tool", 2)],
    }
    if kind == "templated":
        return f"<|begin|><|user|>\n{text}<|end|>\n<|assistant|>\n"
    return text if kind == "plain" else chats[kind]
