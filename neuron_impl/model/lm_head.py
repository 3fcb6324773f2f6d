"""The LM head, run on hidden states that are already computed."""

from typing import Any

import torch
from torch import Tensor

from ..torch_private import with_submodule


class FinishedDecoding:
    """A decoder's output that holds the last hidden state, and None under every other name."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, key: int | str) -> Tensor:
        return getattr(self, key) if isinstance(key, str) else (self.last_hidden_state,)[key]

    def keys(self) -> list[str]:
        """A multimodal model unpacks it into an output of its own."""
        return ["last_hidden_state"]

    def __getattr__(self, name: str) -> None:
        return None


class SkippedDecoder(torch.nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> FinishedDecoding:
        return FinishedDecoding(inputs_embeds)


class Head(torch.nn.Module):
    """The model's forward pass with its decoder skipped, so any scaling or soft-capping of logits is kept."""

    def __init__(self, causal_lm: Any) -> None:
        super().__init__()
        decoder = causal_lm.get_decoder()
        path = next(name for name, module in causal_lm.named_modules() if module is decoder)
        self.without_decoder = replaced(causal_lm, path.split("."), SkippedDecoder())

    def is_frozen(self) -> bool:
        return not any(weight.requires_grad for weight in self.parameters())

    def forward(self, hidden_TD: Tensor) -> Tensor:
        return self.without_decoder(inputs_embeds=hidden_TD[None], use_cache=False).logits[0]


def replaced(module: torch.nn.Module, path: list[str], replacement: torch.nn.Module) -> torch.nn.Module:
    """A view of `module` that shares its weights, with the submodule at `path` replaced."""
    if not path:
        return replacement
    return with_submodule(module, path[0], replaced(module.get_submodule(path[0]), path[1:], replacement))
