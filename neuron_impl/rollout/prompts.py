"""The tokens of the prompts, and the tokens that end a completion."""

from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from jinja2 import TemplateError
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedTokenizerBase
from trl.chat_template_utils import get_chat_template_end_of_turn_token_id

from grpo_runtime.chat import has_bos, template_arguments
from grpo_runtime.episodes.environments import Environments
from grpo_runtime.episodes.template import template_for

from ..options import NeuronOptions, stop_strings_of
from ..packing.buckets import round_up
from ..sampling.stops import StopStrings
from ..types import Example, ModelFacts
from .truncation import TooManyProtected, truncate_with_protected_tokens

ROWS_AT_ONCE = 64


@dataclass
class PromptEncoder:
    tokenizer: PreTrainedTokenizerBase
    config: NeuronOptions
    facts: ModelFacts
    environments: Environments | None = None

    def __post_init__(self) -> None:
        self.has_tools = bool(self.environments and self.environments.has_tools)
        self.template = template_for(self.tokenizer, self.config.chat_template_kwargs, self.environments)
        self.stop_strings = StopStrings(stop_strings_of(self.config), self.tokenizer)
        if self.config.protected_tokens:
            self.check_vocabulary(self.config.protected_tokens, "protected_tokens")

    def __call__(self, rows: list[Example], name: str, first_row: int = 0) -> tuple[list[list[int]], int]:
        """The ids that are both sampled from and scored, and how many of the prompts were cut."""
        encoded = [self.encoded(row, f"Row {index} of {name}") for index, row in enumerate(rows, first_row)]
        limit = self.config.max_prompt_length
        cut = sum(len(ids) > limit for ids in encoded) if limit else 0
        if cut and limit:
            ids_BL = pad_sequence([torch.tensor(ids, dtype=torch.long) for ids in encoded], batch_first=True)
            mask_BL = torch.arange(ids_BL.shape[1]) < torch.tensor([[len(ids)] for ids in encoded])
            try:
                found = truncate_with_protected_tokens(ids_BL, mask_BL, limit, self.config.protected_tokens or [])
            except TooManyProtected as error:
                raise ValueError(
                    f"Row {first_row + error.row} of {name} has {error.needed} protected tokens, more than "
                    f"max_prompt_length={limit}. Raise that to {error.needed}, or protect fewer tokens."
                ) from None
            encoded = [ids_L[mask_L].tolist() for ids_L, mask_L in zip(*found, strict=True)]
        for index, ids in enumerate(encoded, first_row):
            self.check_fits(ids, self.config.max_completion_length, f"Row {index} of {name}")
        return encoded, cut

    def encoded(self, row: Example, what: str) -> list[int]:
        tokenizer, prompt = self.tokenizer, row["prompt"]
        tools = self.environments.schemas_for(row) if self.environments else None
        if isinstance(prompt, str):
            return tokenizer(prompt, add_special_tokens=not has_bos(prompt, tokenizer.bos_token))["input_ids"]
        if not tokenizer.chat_template:
            raise ValueError(f"{what} is a chat, but the tokenizer has no chat template.")
        arguments = template_arguments(prompt, self.template.options) | ({"tools": tools} if tools else {})
        try:
            ids = tokenizer.apply_chat_template(prompt, return_dict=False, **arguments)
        except (TemplateError, ValueError) as error:
            raise ValueError(f"{what} does not fit the chat template: {error}") from error
        self.template.warn_of(prompt, what)
        return ids

    def decode(self, completion_ids: list[list[int]]) -> list[str]:
        return self.tokenizer.batch_decode(completion_ids, skip_special_tokens=True)

    def check(self, dataset: Any, name: str) -> list[int]:
        """Gives the length of the shortest prompt in each bucket that has any, from the smallest bucket up."""
        rows, start, lengths = iter(dataset), 0, set[int]()
        while batch := list(islice(rows, ROWS_AT_ONCE)):
            lengths.update(map(len, self(batch, name, start)[0]))
            start += len(batch)
        return sorted({round_up(n, self.config.prompt_buckets): n for n in sorted(lengths, reverse=True)}.values())

    def check_fits(self, ids: list[int], completion_length: int, what: str) -> None:
        config = self.config
        if not ids:
            raise ValueError(f"{what} has a prompt of no tokens. Remove it, or check the tokenizer.")
        self.check_vocabulary(ids, what)
        if config.prompt_buckets and len(ids) > max(config.prompt_buckets):
            raise ValueError(f"{what} has {len(ids)} tokens, more than any of prompt_buckets={config.prompt_buckets}.")
        limits = {
            "the model's limit on positions": self.facts.position_limit,
            "max_row_tokens": config.max_row_tokens,
            "the largest of row_buckets": max(config.row_buckets or [0]),
        }
        for source, limit in limits.items():
            if limit and len(ids) + completion_length > limit:
                raise ValueError(
                    f"{what} has {len(ids)} tokens. With a completion of {completion_length}, that is over {source}, "
                    f"{limit}. Lower max_completion_length, or set max_prompt_length."
                )

    def check_vocabulary(self, ids: list[int], what: str) -> None:
        """XLA does not raise on an index that is out of range."""
        if min(ids) < 0 or max(ids) >= self.facts.vocabulary:
            raise ValueError(
                f"{what} has token ids from {min(ids)} to {max(ids)}, but the model has {self.facts.vocabulary} "
                "embeddings. Use the model's own tokenizer, or resize its embeddings."
            )


def find_stop_ids(model: Any, tokenizer: PreTrainedTokenizerBase, chat: bool) -> frozenset[int]:
    declared = model.generation_config.eos_token_id
    found = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    if chat:
        found.append(get_chat_template_end_of_turn_token_id(tokenizer))
    return frozenset(token for token in found if token is not None)
