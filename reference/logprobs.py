"""The log-probs that a model gives to completions, in bf16, fp32 or fp64."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

Tokens = list[list[int]]
Weights = dict[str, Tensor] | None  # By name, to stand in for the model's


def token_log_probs(logits_BTV: Tensor, tokens_BT: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each token's log-prob, and the entropy at its position, at the temperature it was sampled with."""
    log_probs_BTV = (logits_BTV / temperature).log_softmax(dim=-1)
    entropy_BT = -(log_probs_BTV.exp() * log_probs_BTV.nan_to_num(neginf=0.0)).sum(dim=-1)
    return log_probs_BTV.gather(-1, tokens_BT[..., None]).squeeze(-1), entropy_BT


def completion_logits(
    model: PreTrainedModel, prompt_ids: Tokens, completion_ids: Tokens, bf16: bool, weights: Weights
) -> tuple[Tensor, Tensor]:
    """The logits that predict each completion token, and that token."""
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
    with precision_of(model, bf16):
        output = torch.func.functional_call(model, weights, (), inputs) if weights else model(**inputs)
        # The logits at one position predict the token at the next. Counted from the end, as the first may be left out.
        return output.logits[rows_B1, targets_BT - 1 - length].float(), ids_BL[rows_B1, targets_BT]


def precision_of(model: PreTrainedModel, bf16: bool) -> AbstractContextManager[Any]:
    if bf16:
        return torch.autocast(model.device.type, torch.bfloat16)
    return Float64() if model.dtype == torch.float64 else nullcontext()


class Float64(TorchFunctionMode):
    """Turns each request for fp32 into one for fp64: transformers casts norms, rotary angles and softmax to fp32."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(value: Any) -> Any:
            return torch.float64 if value is torch.float32 else value

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(widen, args), **{name: widen(value) for name, value in (kwargs or {}).items()})
