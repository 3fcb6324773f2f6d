"""Loading the model that a checkpoint names, and its tokenizer from the same revision."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from accelerate.utils import patch_environment
from torch import Tensor
from torch.nn import Linear
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, PretrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

REPOSITORY_OPTIONS = ("revision", "cache_dir", "token", "local_files_only")
FP16_BASE = (
    "The frozen base is float16, in which GRPO's small gradients underflow, so it is held in float32. "
    "Load it as bfloat16 to halve its memory."
)


def repository_options(options: Mapping[str, Any] | None, *more: str) -> dict[str, Any]:
    """Those of `from_pretrained` that say which copy of a repository is read."""
    return {key: value for key, value in (options or {}).items() if key in (*REPOSITORY_OPTIONS, *more)}


def auto_class_for(config: Mapping[str, Any]) -> Any:
    """Of a composite model, AutoModelForCausalLM would load the text part alone, whose weights have other names."""
    model_type = config.get("model_type")
    composite = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
    is_named = composite in (config.get("architectures") or ())
    if is_named and composite != MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type):
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def load_pretrained(name: str, **options: Any) -> Any:
    """On the CPU whatever `device_map` says, since the trainer places the model."""
    config, _ = PretrainedConfig.get_config_dict(name, **repository_options(options, "subfolder"))
    with patch_environment(FSDP_CPU_RAM_EFFICIENT_LOADING="false"):  # Or only rank 0 would get weights
        return auto_class_for(config).from_pretrained(name, **options | {"device_map": None})


def base_of(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def weights_unused_by_text(model: Any) -> set[Tensor]:
    """In a composite model, those of the vision tower and its projector. They get no gradient."""
    base = base_of(model)
    if getattr(base.config, "vision_config", None) is None:
        return set()
    parts = filter(None, (base.get_decoder(), base.get_input_embeddings(), base.get_output_embeddings()))
    return set(base.parameters()) - {weight for part in parts for weight in part.parameters()}


def freeze_unused_by_text(model: Any) -> None:
    """So a run trains the weights that it would in AutoModelForCausalLM's class, and their checkpoints fit."""
    base = base_of(model)
    if type(base).__name__ != MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(base.config.model_type):
        for weight in weights_unused_by_text(model):
            weight.requires_grad_(False)


def without_routers(peft_config: Any, model: Any) -> Any:
    """PEFT's "all-linear" takes a router that extends `Linear` for one, and then fails on the tuple that it returns."""
    excluded = getattr(peft_config, "exclude_modules", None) or ()
    if getattr(peft_config, "target_modules", None) != "all-linear" or isinstance(excluded, str):
        return peft_config
    linear = [(name, type(module).__name__) for name, module in model.named_modules() if isinstance(module, Linear)]
    routers = [name for name, class_name in linear if class_name.endswith("Router")]
    return replace(peft_config, exclude_modules=[*excluded, *routers]) if routers else peft_config


def load_tokenizer(name: str, model_init_kwargs: Mapping[str, Any] | None, trust_remote_code: bool) -> Any:
    options = {"trust_remote_code": trust_remote_code} | repository_options(model_init_kwargs, "trust_remote_code")
    return AutoTokenizer.from_pretrained(name, **options)
