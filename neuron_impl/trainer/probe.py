"""Finding out whether a model can be packed, by comparing with its forward pass. There is no list of models."""

from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig

from grpo_runtime.pretrained import base_of

from ..backends.eager import EagerBackend
from ..model.policy import Policy
from ..model.reduced import narrow_windows
from ..parallel.layout import Placement
from ..parallel.process_group import Ranks
from ..topology import Topology
from ..torch_private import TorchDispatchMode, is_mutating, tree_map
from ..types import ModelFacts
from .probe_batch import (
    PREDICTING,
    PROMPT_LENGTH,
    SHAPE,
    ProbeBatch,
    decoded_logits,
    log_probs_from,
    probe_batch,
    scored_log_probs,
)

MAX_WEIGHTS_IN_FP64 = 500_000_000


class Upcast(TorchDispatchMode):
    """Computes in one float type whatever the weights are stored in, so that rounding cannot hide a difference."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.is_view or is_mutating(func):
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map(self.widen, (args, kwargs or {}))
        return tree_map(self.widen, func(*args, **kwargs))

    def widen(self, value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_floating_point():
            return value.to(self.dtype)
        return self.dtype if isinstance(value, torch.dtype) and value.is_floating_point else value


def probe(model: Any, value_bytes: int) -> ModelFacts:
    """`model` must be on the CPU. `value_bytes` is the size of the type that it will compute in."""
    vocabulary = vocabulary_of(model)
    batch = probe_batch(vocabulary, packed=True)
    on_cpu = Placement(Ranks(Topology()), EagerBackend(use_cpu=True))
    plain = Policy(model, on_cpu, packed=False, bf16=False, logit_chunk_tokens=SHAPE.targets)
    name, reason = class_name_of(model), ""

    small = sum(weight.numel() for weight in model.parameters()) <= MAX_WEIGHTS_IN_FP64
    for dtype, tolerance in [(torch.float64, 1e-8), (torch.float32, 1e-3)][0 if small else 1 :]:
        with narrow_windows(model.config), Upcast(dtype):
            try:
                with plain.running():
                    logits_BLV = plain.plain_logits(batch.ids_GL)
                    prompt_logits_LV = plain.plain_logits(batch.ids_GL[:1, :PROMPT_LENGTH])[0]
            except Exception as error:  # Some operators have no fp64 form.
                reason = f"{type(error).__name__}: {error}"
                continue
            if differ(logits_BLV[:, :PROMPT_LENGTH], prompt_logits_LV, tolerance):
                raise ValueError(f"{name} is not causal: its logits depend on later tokens. Load it as a decoder.")
            try:
                packed = Policy(model, on_cpu, packed=True, bf16=False, logit_chunk_tokens=SHAPE.targets)
                values = compare_packed(packed, batch, logits_BLV[:, PREDICTING], tolerance)
            except Exception as error:  # A model may fail in any way on a mask or a cache that is not its own.
                reason, values = f"{type(error).__name__}: {error}", 0
        token_bytes = values * value_bytes or 4 * logits_BLV.shape[-1]
        return ModelFacts(values > 0, "" if values else reason, token_bytes, position_limit(model.config), vocabulary)
    raise ValueError(f"{name} cannot be trained: its forward pass fails on plain token ids ({reason}).")


def compare_packed(policy: Policy, batch: ProbeBatch, expected_GTV: Tensor, tolerance: float) -> int:
    """Score packed, then decode from the cache. Gives the values that the KV cache holds for each token."""
    with policy.running():
        log_probs_N = scored_log_probs(policy, batch)
    if differ(log_probs_N, log_probs_from(expected_GTV, batch), tolerance, expected_GTV.std().item()):
        raise ValueError("its packed log-probs differ from those of its forward pass")
    logits_GTV, caches = decoded_logits(policy, batch)
    if differ(logits_GTV, expected_GTV, tolerance):
        raise ValueError("its logits from the static KV cache differ from those of its forward pass")
    return sum(states.numel() for layer in caches for states in layer) // batch.completions_GT.numel()


def vocabulary_of(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]


def class_name_of(model: Any) -> str:
    return type(base_of(model)).__name__


def differ(found: Tensor, expected: Tensor, tolerance: float, scale: float | None = None) -> bool:
    return not (found - expected).abs().max() <= tolerance * (scale or expected.std().item())


def position_limit(model_config: PretrainedConfig) -> int | None:
    """The length past which positions run off a table, or rotary angles start to depend on the longest in a batch."""
    config = model_config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None)
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        return longest if longest and longest > 0 else None
    if rope.get("rope_type") in ("dynamic", "longrope"):
        return rope.get("original_max_position_embeddings", longest)
    return None
