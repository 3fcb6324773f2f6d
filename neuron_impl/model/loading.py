"""Loading the model and its tokenizer on the CPU."""

import json
import os
import warnings
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import PeftModel, get_peft_model
from peft.utils import ModulesToSaveWrapper
from safetensors import safe_open
from torch.overrides import TorchFunctionMode

from grpo_runtime.launch import check_not_distributed
from grpo_runtime.pretrained import (
    FP16_BASE,
    auto_class_for,
    freeze_unused_by_text,
    load_pretrained,
    load_tokenizer,
    repository_options,
    without_routers,
)

from ..options import NeuronOptions
from ..parallel.layout import Casts, is_quantized, move
from ..param_names import innermost
from .quantized import prepare_quantized
from .transformers_private import model_file_if_any

HALVES = (torch.bfloat16, torch.float16)
STORED_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def load_model(
    model: Any, peft_config: Any, config: NeuronOptions, for_shards: bool = False, quantization: Any = None
) -> tuple[Any, Casts]:
    """The model on the CPU, in eval mode, and the types that its weights have yet to take.

    Trainable weights are fp32 master weights: bf16 is only what they compute in, under autocast.
    `for_shards` leaves the weights as their file has them. They are then only mapped, and take no memory.
    """
    dtype, is_named = None, isinstance(model, str | os.PathLike)
    if is_named:
        model, dtype = from_pretrained(os.fspath(model), config, for_shards, quantization)
    elif not isinstance(model, torch.nn.Module) or not hasattr(innermost(model), "get_input_embeddings"):
        raise ValueError(f"model must be a name, a folder or a transformers model, not {type(model).__name__}.")
    elif config.model_init_kwargs:
        raise ValueError("model_init_kwargs has no effect on a model that is already loaded. Pass one or the other.")
    elif quantization is not None:
        raise ValueError("quantization_config has no effect on a model that is already loaded. Pass its name.")
    check_not_distributed(model)
    model = innermost(model)
    prepare_quantized(model, peft_config is not None or hasattr(model, "peft_config"), for_shards)
    move(model, lambda _, tensor: tensor.cpu())

    stored = set(model.parameters())
    if peft_config is not None:
        if isinstance(model, PeftModel):
            raise ValueError("The model already has an adapter. Drop peft_config to train it, or merge it first.")
        with Unrounded(active=dtype == torch.float32):
            revision = (config.model_init_kwargs or {}).get("revision")
            model = get_peft_model(model, without_routers(peft_config, model), revision=revision)
    if is_named:
        freeze_unused_by_text(model)
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.is_prompt_learning:
            raise ValueError(f"{type(adapter).__name__} is not supported, as it adds tokens of its own. Use LoRA.")
        if getattr(adapter, "alora_invocation_tokens", None):
            raise ValueError(
                "Activated LoRA is not supported: a completion that repeats alora_invocation_tokens switches the "
                "adapter off for its earlier tokens, which are then not scored as they were sampled. Use plain LoRA."
            )
        if getattr(adapter, "lora_dropout", 0):
            warnings.warn(f"lora_dropout={adapter.lora_dropout} is not applied: dropout is always off.", stacklevel=3)

    stored.update(*(each.parameters() for each in model.modules() if isinstance(each, ModulesToSaveWrapper)))
    weights = {
        name: weight
        for name, weight in model.named_parameters()
        if weight.is_floating_point() and not is_quantized(weight)
    }
    casts = {name: dtype if dtype and weight in stored else weight.dtype for name, weight in weights.items()}
    trainable = [name for name, weight in weights.items() if weight.requires_grad]
    if not trainable:
        raise ValueError("The model has no trainable weights. Load an adapter with is_trainable=True.")
    # A step of 1e-6 is below the spacing of 16-bit weights, and would be lost.
    trains_halves = any(casts[name] != torch.float32 for name in trainable)
    if trains_halves or (torch.float16 in casts.values() and not config.fp16):
        if not trains_halves:
            warnings.warn(FP16_BASE, stacklevel=4)
        elif len(trainable) < len(weights) and hasattr(model, "peft_config"):
            warnings.warn("The frozen base is kept in fp32, as some of its own weights are trained.", stacklevel=4)
        casts = dict.fromkeys(weights, torch.float32)
        casts |= {name: torch.float32 for name, buffer in model.named_buffers() if buffer.is_floating_point()}
    if model.is_activation_checkpointing:
        model.activation_checkpointing_disable()  # The policy has a form that also works on XLA.
    return model.eval(), casts


def from_pretrained(
    name: str, config: NeuronOptions, as_stored: bool, quantization: Any
) -> tuple[Any, torch.dtype | None]:
    options = {"trust_remote_code": config.trust_remote_code, **(config.model_init_kwargs or {})}
    if quantization is not None and options.setdefault("quantization_config", quantization) is not quantization:
        raise ValueError("quantization_config is both an argument and in model_init_kwargs. Keep one.")
    options.pop("attn_implementation", None)  # The trainer has its own, so flash-attn need not be installed.
    for option in ("tp_plan", "tp_size", "distributed_config"):
        if options.get(option) is not None:
            raise ValueError(f"Remove {option} from model_init_kwargs, and set fsdp or tensor_parallel_size instead.")
    options.setdefault("dtype", options.pop("torch_dtype", torch.float32))
    asked = getattr(torch, options["dtype"], None) if isinstance(options["dtype"], str) else options["dtype"]
    stored = stored_dtype(name, options) if as_stored and isinstance(asked, torch.dtype) else None
    model = load_pretrained(name, **options | ({"dtype": stored} if stored else {}))
    if stored in (None, asked):
        return model, None
    rebuild_buffers(model, asked, options["trust_remote_code"])
    return model, asked


def stored_dtype(name: str, options: dict[str, Any]) -> torch.dtype | None:
    """The one float type in the files' headers, since the config may name another."""
    where = repository_options(options, "subfolder")

    def find(file_name: str) -> str | None:
        return model_file_if_any(name, file_name, **where)

    index = find("model.safetensors.index.json")
    files = set(json.loads(Path(index).read_text())["weight_map"].values()) if index else ["model.safetensors"]
    found = set()
    for path in filter(None, map(find, files)):
        with safe_open(path, "pt") as file:
            found |= {STORED_TYPES.get(file.get_slice(key).get_dtype()) for key in file.keys()}  # noqa: SIM118
    found.discard(None)
    return found.pop() if len(found) == 1 and not options.get("variant") else None


def rebuild_buffers(model: Any, dtype: Any, trust_remote_code: bool) -> None:
    """Those that a model computes, such as Gemma's scale, have been rounded to the type that it was loaded in."""
    with torch.random.fork_rng([]), init_empty_weights(include_buffers=False):
        empty = auto_class_for(model.config.to_dict()).from_config(
            deepcopy(model.config), dtype=dtype, trust_remote_code=trust_remote_code
        )
    saved = set(model.state_dict())
    for name, buffer in model.named_buffers():
        fresh = empty.get_buffer(name)
        buffer.data = buffer.to(fresh.dtype) if name in saved else fresh
    model.config.dtype = dtype


class Unrounded(TorchFunctionMode):
    """PEFT rounds a new adapter to the type of its layer, which is not yet the type that the layer will have."""

    def __init__(self, active: bool) -> None:
        super().__init__()
        self.active = active

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def kept(value: Any) -> Any:
            return torch.float32 if isinstance(value, torch.dtype) and value in HALVES else value

        if self.active and func is torch.Tensor.to:
            args, kwargs = map(kept, args), {name: kept(value) for name, value in (kwargs or {}).items()}
        return func(*args, **(kwargs or {}))


def tokenizer_for(model: Any, tokenizer: Any, config: NeuronOptions) -> Any:
    if tokenizer is None:
        if not model.config.name_or_path:
            raise ValueError(
                "The model was not loaded from a folder or the Hub. Pass its tokenizer as processing_class."
            )
        return load_tokenizer(model.config.name_or_path, config.model_init_kwargs, config.trust_remote_code)
    if not hasattr(tokenizer, "eos_token_id"):
        raise ValueError(
            f"processing_class must be a tokenizer, not {type(tokenizer).__name__}. Only text is supported."
        )
    return tokenizer
