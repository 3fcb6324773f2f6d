"""The order of the prompts, their tokens, and the tokens that end a completion."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

Row = dict[str, Any]  # Its "prompt" is text or a list of chat messages. The other columns are for the rewards.


def prompt_batches(dataset: Sequence[Row], size: int, shuffle: bool, seed: int) -> Iterator[list[Row]]:
    """Batches of rows without end, in TRL's order. Rows that do not fill an epoch's last batch sit that epoch out."""
    if len(dataset) < size:
        raise ValueError(f"The dataset has {len(dataset)} rows, but one rollout takes {size} prompts.")
    count, generator = len(dataset), torch.Generator().manual_seed(seed)
    orders = (torch.randperm(count, generator=generator).tolist() if shuffle else range(count) for _ in repeat(None))
    starts = range(0, count - size + 1, size)
    return ([dataset[index] for index in order[start : start + size]] for order in orders for start in starts)


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase, prompt: str | list[Any], options: dict[str, Any] | None
) -> list[int]:
    if isinstance(prompt, str):
        has_bos = tokenizer.bos_token and prompt.startswith(tokenizer.bos_token)  # As templated text has
        ids = tokenizer(prompt, add_special_tokens=not has_bos)["input_ids"]
    else:
        # An assistant's turn at the end is the start of the reply, unless it calls a tool or the options say not.
        is_open = prompt[-1]["role"] == "assistant" and not prompt[-1].get("tool_calls")
        continues = is_open and (options or {}).get("continue_final_message", True)
        options = {"add_generation_prompt": not continues, **(options or {}), "continue_final_message": continues}
        ids = tokenizer.apply_chat_template(prompt, return_dict=False, **options)  # The template writes any BOS.
        if continues:
            check_last_turn(tokenizer, prompt, options)
    if not ids:
        raise ValueError(f"The prompt {prompt!r:.200} has no tokens. Remove its row, or check the tokenizer.")
    return ids


def check_last_turn(tokenizer: PreTrainedTokenizerBase, chat: list[Any], options: dict[str, Any]) -> None:
    """The prompt is cut at the end of the field that is continued, so it loses any that the template writes later."""
    field, closed = options["continue_final_message"], options | {"continue_final_message": False}
    render = partial(tokenizer.apply_chat_template, tokenize=False)
    for name in sorted(chat[-1].keys() - {"role", field if isinstance(field, str) else "content"}):
        without = [*chat[:-1], {"content": ""} | {key: value for key, value in chat[-1].items() if key != name}]
        is_written = chat[-1][name] and render(without, **closed) != render(chat, **closed)
        if is_written and render(without, **options) == render(chat, **options):
            raise ValueError(f"Continuing the turn {chat[-1]!r:.200} would drop its {name!r}. Leave that out.")


def truncated(tokens: list[int], target_length: int, protected_tokens: Collection[int], row: int) -> list[int]:
    """Every protected token and the rightmost of the others, in order."""
    needed = sum(token in protected_tokens for token in tokens)
    if needed > target_length:
        raise ValueError(
            f"Row {row} has {needed} protected tokens, and cannot be cut to {target_length}. "
            f"A length of {needed} would do."
        )
    unprotected = [index for index, token in enumerate(tokens) if token not in protected_tokens]
    dropped = set(unprotected[: max(len(tokens) - target_length, 0)])
    return [token for index, token in enumerate(tokens) if index not in dropped]


def stop_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, chat: bool) -> set[int]:
    """The tokenizer's EOS, the model's, and for a chat the special token that its template ends a reply with."""
    declared = model.generation_config.eos_token_id
    stop_ids = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
    if chat:
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
        ending = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("REPLY")[2].rstrip()
        last = tokenizer(ending, add_special_tokens=False)["input_ids"][-1:]
        stop_ids |= set(last) & set(tokenizer.get_added_vocab().values())
    return stop_ids - {None}
