"""A checkpoint as one of Tunix's own models, and that model's weights under the checkpoint's names."""

import re
from importlib import import_module
from typing import Any

import jax.numpy as jnp
import numpy
import torch
from flax import nnx
from torch import Tensor

from .shims import key_mapping

FAMILIES = {"llama": "llama3", "qwen2": "qwen2", "qwen3": "qwen3"}


def load_model(path: str, config: Any, mesh: Any) -> Any:
    family = FAMILIES[config.model_type]
    tying = "weight_tying" if family == "llama3" else "use_tied_embedding"
    shape = import_module(f"tunix.models.{family}.model").ModelConfig(
        num_layers=config.num_hidden_layers,
        vocab_size=config.vocab_size,
        embed_dim=config.hidden_size,
        hidden_dim=config.intermediate_size,
        num_heads=config.num_attention_heads,
        head_dim=config.head_dim,
        num_kv_heads=config.num_key_value_heads,
        rope_theta=config.rope_parameters["rope_theta"],
        norm_eps=config.rms_norm_eps,
        **{tying: config.tie_word_embeddings},
    )
    loader = import_module(f"tunix.models.{family}.params")
    return loader.create_model_from_safe_tensors(path, shape, mesh, dtype=jnp.float32)


def weights_of(model: Any, original: Any) -> dict[str, Tensor]:
    """The loader's mapping, run backwards. `original` is the same model in transformers."""
    held = {".".join(map(str, path)): each for path, each in nnx.to_flat_state(nnx.state(model, nnx.Param))}
    mapping, weights = key_mapping(FAMILIES[original.config.model_type], model.config), {}
    for name, weight in original.named_parameters():
        pattern = next(each for each in mapping if re.fullmatch(each, name))
        target, transform = mapping[pattern]
        value = torch.from_numpy(numpy.array(held[re.sub(pattern, target, name)][...]))
        is_transposed = transform and transform[0] == (1, 0)
        weights[name] = value.reshape(weight.T.shape).T if is_transposed else value.reshape(weight.shape)
    return weights
