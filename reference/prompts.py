"""The order of the prompts, their tokens, and the tokens that end a completion."""

from collections.abc import Iterator
from typing import Any

import torch

from grpo_runtime.data import is_stream, stream_batches


def prompt_batches(dataset: Any, size: int, shuffle: bool, seed: int) -> Iterator[list[dict[str, Any]]]:
    """Batches of rows without end, in TRL's order. Rows that do not fill an epoch's last batch sit that epoch out."""
    if is_stream(dataset):
        yield from stream_batches(dataset, size, shuffle, seed)
    generator = torch.Generator().manual_seed(seed)
    while True:
        order = torch.randperm(len(dataset), generator=generator).tolist() if shuffle else range(len(dataset))
        for start in range(0, len(order) - size + 1, size):
            yield [dataset[index] for index in order[start : start + size]]


def encode_prompt(tokenizer: Any, prompt: str | list[dict[str, str]], chat_template_kwargs: Any) -> list[int]:
    if isinstance(prompt, str):
        ids = tokenizer(prompt)["input_ids"]
    else:
        options = chat_template_kwargs or {}
        text = tokenizer.apply_chat_template(prompt, add_generation_prompt=True, tokenize=False, **options)
        ids = tokenizer(text, add_special_tokens=False)["input_ids"]  # The template has written its own BOS.
    if not ids:
        raise ValueError(f"The prompt {prompt!r:.200} has no tokens. Remove its row, or check the tokenizer.")
    return ids


def stop_token_ids(model: Any, tokenizer: Any, chat: bool) -> set[int]:
    """The tokenizer's EOS, the model's own, and for a chat the special token that its template ends a reply with."""
    declared = model.generation_config.eos_token_id
    stop_ids = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
    if chat:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
        ending = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("REPLY")[2].rstrip()
        last = tokenizer(ending, add_special_tokens=False)["input_ids"][-1:]
        stop_ids |= set(last) & set(tokenizer.get_added_vocab().values())
    return stop_ids - {None}
