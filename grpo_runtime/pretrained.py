"""Loading the model that a checkpoint names, and its tokenizer from the same revision."""

from collections.abc import Mapping
from typing import Any

from accelerate.utils import patch_environment
from torch import Tensor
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


def weights_unused_by_text(model: Any) -> list[Tensor]:
    """Those of a vision tower and its projector, where AutoModelForCausalLM would have left them out."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    named = {"model_type": base.config.model_type, "architectures": [type(base).__name__]}
    if auto_class_for(named) is AutoModelForCausalLM:
        return []
    parts = filter(None, (base.get_decoder(), base.get_input_embeddings(), base.get_output_embeddings()))
    used = {weight for part in parts for weight in part.parameters()}
    return [weight for weight in base.parameters() if weight not in used]


def freeze_unused_by_text(model: Any) -> None:
    """They get no gradient, but would take optimizer state and weight decay."""
    for weight in weights_unused_by_text(model):
        weight.requires_grad_(False)


def load_tokenizer(name: str, model_init_kwargs: Mapping[str, Any] | None, trust_remote_code: bool) -> Any:
    options = {"trust_remote_code": trust_remote_code} | repository_options(model_init_kwargs, "trust_remote_code")
    return AutoTokenizer.from_pretrained(name, **options)
