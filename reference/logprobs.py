"""The log-probs that a model gives to completions."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .precision import Float64, precision_of  # noqa: F401
from .sampling import kept_log_mass


def token_log_probs(logits_BTV: Tensor, tokens_BT: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each token's log-prob, and the entropy at its position, at the temperature it was sampled with."""
    log_probs_BTV = (logits_BTV / temperature).log_softmax(dim=-1)
    entropy_BT = -(log_probs_BTV.exp() * log_probs_BTV.nan_to_num(neginf=0.0)).sum(dim=-1)
    return log_probs_BTV.gather(-1, tokens_BT[..., None]).squeeze(-1), entropy_BT


@contextmanager
def weights_set_to(model: Any, weights: dict[str, Tensor]) -> Iterator[None]:
    """In place, since FSDP gathers a layer from the shards that it holds."""
    live = {name: model.get_parameter(name).detach() for name in weights}
    own = {name: weight.clone() for name, weight in live.items()}
    try:
        for name, weight in live.items():
            weight.copy_(weights[name])
        yield
    finally:
        for name, weight in live.items():
            weight.copy_(own[name])


def score(
    model: Any,
    prompt_ids: list[list[int]],
    completion_ids: list[list[int]],
    config: Any,
    weights: dict[str, Tensor],
    filtered: bool = False,
) -> tuple[Tensor, Tensor]:
    """The log-probs and entropies of the completions, with any `weights` in place of the model's own.

    `filtered` gives the log-probs as a sampler has them: among the tokens that top-k, top-p and min-p keep.
    """
    # Padding goes on the right, where a causal model cannot see it and no position shifts.
    sequences = [torch.tensor(prompt + tokens) for prompt, tokens in zip(prompt_ids, completion_ids, strict=True)]
    ids_BL = pad_sequence(sequences, batch_first=True).to(model.device)
    length = ids_BL.shape[1]
    targets_BT = torch.tensor([[len(prompt)] for prompt in prompt_ids]) + torch.arange(max(map(len, completion_ids)))
    targets_BT = targets_BT.clamp(max=length - 1).to(ids_BL.device)
    rows_B1 = torch.arange(len(ids_BL), device=ids_BL.device)[:, None]

    inputs: dict[str, Any] = {"input_ids": ids_BL, "use_cache": False}
    causal_lm = model.get_base_model() if hasattr(model, "get_base_model") else model
    if "logits_to_keep" in inspect.signature(causal_lm.forward).parameters:
        inputs["logits_to_keep"] = length - min(map(len, prompt_ids)) + 1
    with precision_of(model, config.bf16):
        with weights_set_to(model, weights):
            logits_BLV = model(**inputs).logits
        # The logits at one position predict the token at the next. Counted from the end, as the first may be left out.
        logits_BTV = logits_BLV[rows_B1, targets_BT - 1 - length].float()
    log_probs_BT, entropy_BT = token_log_probs(logits_BTV, ids_BL[rows_B1, targets_BT], config.temperature)
    if filtered:
        log_probs_BT = log_probs_BT - kept_log_mass(logits_BTV.flatten(0, 1), config).view_as(log_probs_BT)
    return log_probs_BT, entropy_BT
