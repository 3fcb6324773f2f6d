"""What a reward must be given, and what a reward model must make of it."""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedTokenizerFast

from . import load


def completion_of(tokenizer: Any, prompt: Any, prompt_ids: list[int], ids: list[int], parses: bool) -> Any:
    """Text without its special tokens, or for a chat a list of one message."""
    text = tokenizer.decode(ids, skip_special_tokens=True)
    if isinstance(prompt, str):
        return text
    if parses and getattr(tokenizer, "response_template", None):
        return [{"content": ""} | tokenizer.parse_response(ids, prefix=prompt_ids)]
    return [{"role": "assistant", "content": text}]


class RewardModel:
    """The first logit for each prompt and completion, with no padding."""

    __name__ = "model"

    def __init__(self, folder: str, template_options: dict[str, Any] | None, fp64: bool) -> None:
        dtype = torch.float64 if fp64 else torch.float32
        self.model = AutoModelForSequenceClassification.from_pretrained(folder, dtype=dtype).eval()
        self.tokenizer, self.options = PreTrainedTokenizerFast.from_pretrained(folder), template_options or {}

    @torch.no_grad()
    def __call__(self, prompts: list[Any], completions: list[Any], **_: Any) -> list[float]:
        return [self.score(prompt + completion) for prompt, completion in zip(prompts, completions, strict=True)]

    def score(self, text: Any) -> float:
        if not isinstance(text, str):
            text = self.tokenizer.apply_chat_template(text, tokenize=False, **self.options)
        with load.module("logprobs").precision_of(self.model, bf16=False):
            return self.model(input_ids=torch.tensor([self.tokenizer.encode(text)])).logits[0, 0].item()
