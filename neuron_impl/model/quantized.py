"""A frozen base in 4 or 8 bits, through bitsandbytes, as QLoRA has it (arXiv:2305.14314)."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..parallel.layout import is_quantized
from .wrapping import forwards_wrapped


def quantized_layers(model: torch.nn.Module) -> list[Any]:
    return [module for module in model.modules() if any(map(is_quantized, module.parameters(recurse=False)))]


def prepare_quantized(model: Any, has_adapter: bool, splits_weights: bool) -> None:
    if not getattr(model, "is_quantized", False):
        return
    if not (layers := quantized_layers(model)):
        raise ValueError("Only bitsandbytes' quantization is supported. Load the model with that, or in bf16.")
    if not has_adapter:
        raise ValueError("Quantized weights cannot be trained. Pass a peft_config, or load the model in bf16.")
    if splits_weights:
        raise ValueError("Quantized weights cannot be sharded. Unset fsdp and tensor_parallel_size, or load in bf16.")
    for layer in layers:
        # In eval mode on such a CPU, a layer would repack its weight for a kernel that gives no gradient.
        layer.support_avx512bf16_for_cpu = False


def dequantized(model: torch.nn.Module) -> AbstractContextManager[None]:
    """For the probe. Each layer computes in the type of its input and on its device, and so rounds nothing more."""
    return forwards_wrapped(quantized_layers(model), plain_linear)


def plain_linear(forward: Callable[..., Tensor], inputs: Tensor) -> Tensor:
    from transformers.integrations.bitsandbytes import dequantize_bnb_weight

    layer = (forward.args[0] if isinstance(forward, partial) else forward).__self__  # type: ignore[union-attr]
    with torch.no_grad():
        weight = dequantize_bnb_weight(layer.weight, getattr(layer, "state", None))
    return torch.nn.functional.linear(inputs, weight.to(inputs), None if layer.bias is None else layer.bias.to(inputs))
