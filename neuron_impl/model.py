"""Loading the model, and moving it to the device and back."""

import os
import warnings
from functools import partial
from typing import Any

import torch
from peft import PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from .backends import Backend


def load_model(model: Any, peft_config: Any, config: Any) -> Any:
    """The model on the CPU, in eval mode, with its trainable weights in fp32."""
    if isinstance(model, str | os.PathLike):
        options = {"trust_remote_code": config.trust_remote_code, **(config.model_init_kwargs or {})}
        options.setdefault("dtype", options.pop("torch_dtype", torch.float32))
        model = AutoModelForCausalLM.from_pretrained(os.fspath(model), **options)
    elif not hasattr(model, "get_input_embeddings"):
        raise ValueError(f"model must be a name, a folder or a transformers model, not {type(model).__name__}.")
    elif config.model_init_kwargs:
        raise ValueError("model_init_kwargs has no effect on a model that is already loaded. Pass one or the other.")
    if getattr(model, "is_quantized", False):
        raise ValueError("Quantized models are not supported. Load the model in fp32 or bf16.")
    refuse_router_loss(model.config.get_text_config(), config.router_aux_loss_coef)
    move(model, torch.device("cpu"))

    if peft_config is not None:
        if isinstance(model, PeftModel):
            raise ValueError("The model already has an adapter. Drop peft_config to train it, or merge it first.")
        model = get_peft_model(model, peft_config)
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning:
            raise ValueError(f"{type(adapter).__name__} is not supported, as it adds tokens of its own. Use LoRA.")
        if getattr(adapter, "lora_dropout", 0):
            warnings.warn(f"lora_dropout={adapter.lora_dropout} is not applied: dropout is always off.", stacklevel=3)

    trainable = [weight for weight in model.parameters() if weight.requires_grad]
    if not trainable:
        raise ValueError("The model has no trainable weights. Load an adapter with is_trainable=True.")
    if any(weight.dtype != torch.float32 for weight in trainable):
        model.float()  # A step of 1e-6 is below the spacing of 16-bit weights, and would be lost.
    if model.is_activation_checkpointing:
        model.activation_checkpointing_disable()  # The policy does its own, which also works on XLA.
    return model.eval()


def refuse_router_loss(model_config: Any, coefficient: float | None) -> None:
    if coefficient is None:
        coefficient = getattr(model_config, "router_aux_loss_coef", 0)
    if coefficient and hasattr(model_config, "output_router_logits"):
        raise ValueError(
            f"router_aux_loss_coef={coefficient} is not supported. "
            "Set router_aux_loss_coef=0 in the config to train this mixture of experts without a balancing loss."
        )


def load_tokenizer(tokenizer: Any, model: Any, trust_remote_code: bool) -> Any:
    if tokenizer is None:
        if not model.config.name_or_path:
            raise ValueError(
                "The model was not loaded from a folder or the Hub. Pass its tokenizer as processing_class."
            )
        return AutoTokenizer.from_pretrained(model.config.name_or_path, trust_remote_code=trust_remote_code)
    if not hasattr(tokenizer, "eos_token_id"):
        raise ValueError(
            f"processing_class must be a tokenizer, not {type(tokenizer).__name__}. Only text is supported."
        )
    return tokenizer


def move(model: torch.nn.Module, device: torch.device) -> None:
    """As `model.to(device)`, which between the CPU and XLA would untie the embeddings from the head."""
    moved: dict[torch.Tensor, Any] = {}
    for module in model.modules():
        stores: list[dict[str, Any]] = [module._parameters, module._buffers]
        for store in stores:
            for name, tensor in store.items():
                if tensor is None or tensor.device == device:
                    continue
                if tensor not in moved:
                    copy = tensor.detach().to(device)
                    moved[tensor] = torch.nn.Parameter(copy, tensor.requires_grad) if store is stores[0] else copy
                store[name] = moved[tensor]


def save_through_host(model: Any, backend: Backend) -> None:
    """Make `save_pretrained` work on XLA, where safetensors cannot read a tensor. Merging an adapter keeps this."""
    for each in (model, model.get_base_model()) if isinstance(model, PeftModel) else (model,):
        each.save_pretrained = partial(save_pretrained, each, backend)


def save_pretrained(model: Any, backend: Backend, save_directory: Any, *args: Any, **options: Any) -> None:
    state = options.pop("state_dict", None) or model.state_dict(keep_vars=True)
    wanted = set(state.values())
    if isinstance(model, PeftModel):  # The frozen layers are not saved, so they are not read.
        wanted = {tensor for name, tensor in state.items() if set(name.split(".")) & set(model.peft_config)}
        embeddings = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
        wanted |= {weight for module in embeddings for weight in module.parameters()}  # Saved if they were resized
    on_device = [tensor for tensor in wanted if tensor.device.type != "cpu"]
    on_host = dict(zip(on_device, backend.download(on_device), strict=True))
    state = {name: on_host.get(tensor, tensor.detach()) for name, tensor in state.items()}
    type(model).save_pretrained(model, save_directory, *args, state_dict=state, **options)
