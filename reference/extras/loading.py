"""The core's model, loaded as the class that its checkpoint names, and refused if it cannot be trained."""

import warnings

import torch
from peft import PeftConfig
from transformers import PreTrainedModel

from grpo_runtime.launch import check_not_distributed
from grpo_runtime.pretrained import FP16_BASE, freeze_unused_by_text, load_pretrained, without_routers

from ..model import build_model
from .param_names import unwrap


def prepared_model(given: str | PreTrainedModel, peft_config: PeftConfig | None) -> PreTrainedModel:
    model = load_pretrained(given, dtype=torch.float32) if isinstance(given, str) else given
    check_not_distributed(model)
    model = unwrap(model)
    if peft_config is not None and hasattr(model, "peft_config"):
        raise ValueError("The model already has an adapter. Drop peft_config to train it, or merge it first.")
    was_fp16 = any(weight.dtype == torch.float16 for weight in model.parameters())
    model = build_model(model, without_routers(peft_config, model))
    if was_fp16 and hasattr(model, "peft_config"):
        warnings.warn(FP16_BASE, stacklevel=2)
    if isinstance(given, str):
        freeze_unused_by_text(model)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError("The model has no trainable weights. Load an adapter with is_trainable=True.")
    return model
