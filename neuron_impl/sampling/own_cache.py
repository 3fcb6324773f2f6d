"""Decoding from the cache that a model keeps itself, for one that cannot use the static cache. Only in eager mode."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grpo_runtime.pretrained import base_of

from ..model.policy import Policy
from ..packing.pack import Tokens

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class OwnCache:
    """The prompts are padded on the left, as `generate` pads them."""

    def __init__(self, policy: Policy, prompts: Sequence[Tokens], width: int) -> None:
        self.policy, self.cache = policy, dict[str, Any]()
        ids = [[0] * (width - len(prompt)) + list(prompt) for prompt in prompts]
        mask = [[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts]
        self.unseen_BL, self.mask_BL = policy.backend.upload((torch.tensor(ids), torch.tensor(mask)))
        self.takes = set(inspect.signature(type(base_of(policy.model)).forward).parameters)

    def next_logits(self) -> Tensor:
        positions_BL = (self.mask_BL.cumsum(1) - 1).clamp(min=0)[:, -self.unseen_BL.shape[1] :]
        optional = {"position_ids": positions_BL, "logits_to_keep": 1}
        inputs = {"input_ids": self.unseen_BL, "attention_mask": self.mask_BL, "use_cache": True, **self.cache}
        with self.policy.running(), self.policy.precision():
            output = self.policy.model(**inputs, **{name: optional[name] for name in optional.keys() & self.takes})
        self.cache = next({name: output[name]} for name in CACHE_NAMES if name in output)
        return output.logits[:, -1].float()

    def append(self, tokens_B: Tensor) -> None:
        self.unseen_BL = tokens_B[:, None]
        self.mask_BL = torch.cat([self.mask_BL, torch.ones_like(self.unseen_BL)], 1)
