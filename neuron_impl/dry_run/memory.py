"""The memory that one device needs, from a model's config alone. No weight is read, and no device is touched."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor
from transformers import AutoConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from grpo_runtime.pretrained import auto_class_for, freeze_unused_by_text, repository_options

from ..kernels import STORED_SCORES_BLOCK
from ..model.attention import LONGEST_ROW_KEPT
from ..options import NeuronOptions
from ..packing.buckets import round_up
from ..packing.planner import RowPlanner
from ..parallel.tp_plan import split_axes, tensor_plan
from ..rollout.prompts import PromptEncoder
from ..sampling.cache_sizes import DEFAULT_CACHE_BYTES, cache_width, pool_shape, prompt_runs
from ..topology import topology_of
from ..trainer.probe import position_limit
from ..types import ModelFacts

FP32 = 4
# What a layer saves for each token, counted on Llama with LoRA, and the copies of the logits in a backward pass
HIDDEN_COPIES, INTERMEDIATE_COPIES, SCORE_COPIES, LOGIT_COPIES = 10, 5, 3, 5
GRADIENT_COPIES = 3  # Of the intermediate size, in the layer whose backward pass is running


@dataclass
class Estimate:
    """In bytes, without what the libraries and the device's runtime take."""

    resident: dict[str, int]
    phases: dict[str, dict[str, int]]  # On top of that, one at a time

    @property
    def peak(self) -> int:
        return sum(self.resident.values()) + max(sum(parts.values()) for parts in self.phases.values())


def empty_model(name: str, peft_config: Any, config: NeuronOptions) -> Any:
    options = config.model_init_kwargs or {}
    remote = {"trust_remote_code": options.get("trust_remote_code", config.trust_remote_code)}
    model_config = AutoConfig.from_pretrained(name, **repository_options(options, "subfolder"), **remote)
    dtype = options.get("dtype", options.get("torch_dtype", torch.float32)) if peft_config else torch.float32
    dtype = model_config.dtype if dtype == "auto" else dtype
    with torch.device("meta"):
        model = auto_class_for(model_config.to_dict()).from_config(model_config, dtype=dtype, **remote)
        model = model.float() if model.dtype == torch.float16 else model
        model = get_peft_model(model, peft_config) if peft_config else model
    freeze_unused_by_text(model)
    return model


def assumed_facts(model: Any, bf16: bool) -> ModelFacts:
    """Those that the probe finds of a model that can be packed."""
    sizes = model.config.get_text_config()
    heads, layers = sizes.num_attention_heads, sum(isinstance(m, GradientCheckpointingLayer) for m in model.modules())
    width = getattr(sizes, "num_key_value_heads", heads) * (
        getattr(sizes, "head_dim", None) or sizes.hidden_size // heads
    )
    token_bytes = 2 * layers * width * (2 if bf16 else model.dtype.itemsize)
    return ModelFacts(True, "", token_bytes, position_limit(model.config), sizes.vocab_size)


def estimate(model: Any, config: NeuronOptions, prompt_length: int, bf16: bool) -> Estimate:
    topology, sizes = topology_of(config), model.config.get_text_config()
    tensor, shards = topology.tensor_size, topology.data_size if topology.fsdp else 1
    split = split_axes(tensor_plan(model, tensor))

    def held(weights: Iterable[Tensor]) -> int:
        """While they are gathered."""
        return sum(weight.nbytes // (tensor if weight in split else 1) for weight in weights)

    layers = [held(each.parameters()) for each in model.modules() if isinstance(each, GradientCheckpointingLayer)]
    unsharded, trained = held(model.parameters()), held(w for w in model.parameters() if w.requires_grad) // shards
    state_shards = topology.data_size if topology.zero1 else 1
    moments = 0 if config.optim == "sgd" else 2 * trained // state_shards
    resident = {"weights": unsharded // shards, "gradient": trained, "optimizer state": moments}
    resident["reference policy"] = trained if config.beta else 0

    value, hidden, heads = 2 if bf16 else model.dtype.itemsize, sizes.hidden_size, sizes.num_attention_heads
    facts, length = assumed_facts(model, bf16), config.max_completion_length
    token_bytes = facts.bytes_per_token
    runs, run = prompt_runs(config.generation_batch_size, config.num_generations, topology.data_size)
    width = cache_width(round_up(prompt_length, config.prompt_buckets))
    prompts, slots = pool_shape(
        runs, run, width, length, (config.max_cache_bytes or DEFAULT_CACHE_BYTES) // max(token_bytes, 1)
    )
    sampling = {
        "gathered weights": unsharded if topology.fsdp else 0,
        "KV cache": (prompts * width + slots * length) * token_bytes // tensor,
        "logits": slots * sizes.vocab_size * FP32 * LOGIT_COPIES,
    }

    planner = RowPlanner.for_run(config, facts)
    PromptEncoder(None, config, facts).check_fits([0] * prompt_length, length, "The longest prompt")
    row = planner.shape_for([range(prompt_length)], [range(length)])
    intermediate = getattr(sizes, "intermediate_size", None) or 4 * hidden
    layer = row.tokens * (HIDDEN_COPIES * hidden + INTERMEDIATE_COPIES * intermediate // tensor) * value
    if getattr(sizes, "attn_logit_softcapping", None) or any(name.endswith("sinks") for name in model.state_dict()):
        queries = row.tokens if row.tokens <= LONGEST_ROW_KEPT else STORED_SCORES_BLOCK  # No fused kernel has those.
        layer += SCORE_COPIES * heads // tensor * queries * row.mean_keys * FP32
    between = row.tokens * hidden * model.dtype.itemsize if config.activation_checkpointing else layer
    running = layer + row.tokens * GRADIENT_COPIES * intermediate // tensor * value
    outside = unsharded - sum(layers)
    backward = {
        # The embeddings and the head, and a layer with the next. Each passes through a buffer of its size.
        "gathered weights": 2 * (outside + 2 * max(layers, default=0)) if topology.fsdp else 0,
        "activations": running + (0 if config.activation_offloading else len(layers) * between),
        "logits": min(row.targets, config.logit_chunk_tokens) * sizes.vocab_size * FP32 * LOGIT_COPIES,
        "a row's gradient": 2 * trained,
    }
    # The fused AdamW writes in place, and needs only a clipped copy of the gradient.
    step = {"new values": (1 if moments else 2) * trained + (2 * trained if topology.zero1 else 0)}
    return Estimate(resident, {"sampling": sampling, "the backward pass": backward, "the optimizer's step": step})
