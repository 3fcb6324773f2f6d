"""Loading a job's model."""

from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from ..private.torch import with_checkpoint_wrapper, with_compile_wrapper

WRAPPERS = {"checkpoint": with_checkpoint_wrapper, "compile": with_compile_wrapper}


def load_model(
    model_path: str,
    adapter_path: str | None,
    default_attention: bool = False,
    merges_adapter: bool = False,
    frozen: tuple[str, ...] = (),
) -> Any:
    # The other kinds of attention leave out some models' soft caps.
    attention = {} if default_attention else {"attn_implementation": "eager"}
    model = AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32, **attention)
    if adapter_path:
        model = PeftModel.from_pretrained(model, adapter_path, is_trainable=True, torch_device="cpu")
    if merges_adapter:
        model = model.merge_and_unload().requires_grad_()
    for name, weight in model.named_parameters():
        if any(part in name for part in frozen):
            weight.requires_grad_(False)
    return model


def wrapped(model: Any, wrappers: tuple[str, ...]) -> Any:
    """The model with each decoder layer inside these wrappers, innermost first."""
    for name in wrappers:
        layers = model.get_decoder().layers
        for index, layer in enumerate(layers):
            layers[index] = WRAPPERS[name](layer)
    return model
