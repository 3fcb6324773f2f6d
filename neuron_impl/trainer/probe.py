"""Finding out whether a model can be packed, by comparing with its forward pass. There is no list of models."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig

from grpo_runtime.pretrained import base_of

from ..backends.eager import EagerBackend
from ..model.policy import Policy
from ..model.recurrent import mixers_of
from ..model.reduced import buffers_kept, narrow_windows
from ..parallel.layout import Placement
from ..parallel.process_group import Ranks
from ..topology import Topology
from ..torch_private import tree_leaves
from ..types import ModelFacts
from ..upcast import Upcast
from .probe_batch import (
    PREDICTING,
    PROMPT_LENGTH,
    SHAPE,
    decoded_logits,
    log_probs_from,
    logits_from_own_cache,
    probe_batch,
    scored_log_probs,
)

MAX_WEIGHTS_IN_FP64 = 500_000_000


def probe(model: Any, value_bytes: int) -> ModelFacts:
    """`model` must be on the CPU. `value_bytes` is the size of the type that it will compute in."""
    vocabulary = vocabulary_of(model)
    batch = probe_batch(vocabulary)
    on_cpu = Placement(Ranks(Topology()), EagerBackend(use_cpu=True))
    plain = Policy(model, on_cpu, packed=False, half=None, logit_chunk_tokens=SHAPE.targets)
    name, reason = class_name_of(model), ""

    small = sum(weight.numel() for weight in model.parameters()) <= MAX_WEIGHTS_IN_FP64
    for dtype, tolerance in [(torch.float64, 1e-8), (torch.float32, 1e-3)][0 if small else 1 :]:
        with narrow_windows(model.config), buffers_kept(model), Upcast(dtype):
            try:
                with plain.running():
                    logits_BLV = plain.plain_logits(batch.ids_GL)
                    prompt_logits_LV = plain.plain_logits(batch.ids_GL[:1, :PROMPT_LENGTH])[0]
            except Exception as error:  # Some operators have no fp64 form.
                reason = f"{type(error).__name__}: {error}"
                continue
            if differ(logits_BLV[:, :PROMPT_LENGTH], prompt_logits_LV, tolerance):
                raise ValueError(f"{name} is not causal: its logits depend on later tokens. Load it as a decoder.")
            expected_GTV, sizes = logits_BLV[:, PREDICTING], model.config.get_text_config()
            facts = ModelFacts(True, "", 0, position_limit(model.config), vocabulary, trained_positions(sizes))
            for resumes_scan in (True, False) if mixers_of(model) else (True,):
                try:
                    packed = Policy(model, on_cpu, True, None, SHAPE.targets, resumes_scan)
                    values, state_values = compare_packed(packed, expected_GTV, tolerance)
                    facts = replace(facts, bytes_per_token=max(values * value_bytes, 1), state_bytes=4 * state_values)
                    return replace(facts, resumes_scan=resumes_scan)
                except Exception as error:  # A model may fail in any way on a mask or a cache that is not its own.
                    reason = f"{type(error).__name__}: {error}"
            facts = unpacked(facts, reason, expected_GTV.shape[-1])
            with suppress(Exception):
                if not differ(logits_from_own_cache(plain, batch), expected_GTV, tolerance):
                    return replace(facts, own_cache_bytes=2 * sizes.num_hidden_layers * sizes.hidden_size * value_bytes)
            return facts
    raise ValueError(f"{name} cannot be trained: its forward pass fails on plain token ids ({reason}).")


def compare_packed(policy: Policy, expected_GTV: Tensor, tolerance: float) -> tuple[int, int]:
    """Score packed, then decode from the cache. Gives the values that it holds for each token, and for each state."""
    batch = probe_batch(vocabulary_of(policy.model), policy.one_per_row)
    with policy.running():
        log_probs_N = scored_log_probs(policy, batch)
    if differ(log_probs_N, log_probs_from(expected_GTV, batch), tolerance, expected_GTV.std().item()):
        raise ValueError("its packed log-probs differ from those of its forward pass")
    logits_GTV, layout = decoded_logits(policy, batch)
    if differ(logits_GTV, expected_GTV, tolerance):
        raise ValueError("its logits from the static KV cache differ from those of its forward pass")
    values, state_values = (sum(map(Tensor.numel, tree_leaves(each))) for each in (layout.stored, layout.states))
    return values // batch.completions_GT.numel(), state_values // len(batch.ids_GL)


def unpacked(facts: ModelFacts, reason: str, logits: int) -> ModelFacts:
    return replace(facts, packed=False, reason=reason, bytes_per_token=4 * logits, state_bytes=0)


def trained_positions(sizes: PretrainedConfig) -> int | None:
    return max(getattr(sizes, "max_position_embeddings", None) or 0, 0) or None


def vocabulary_of(model: Any) -> int:
    return model.get_input_embeddings().weight.shape[0]


def class_name_of(model: Any) -> str:
    return type(base_of(model)).__name__


def differ(found: Tensor, expected: Tensor, tolerance: float, scale: float | None = None) -> bool:
    return not (found - expected).abs().max() <= tolerance * (scale or expected.std().item())


def position_limit(model_config: PretrainedConfig) -> int | None:
    """The length past which positions run off a table, or rotary angles start to depend on the longest in a batch."""
    config = model_config.get_text_config()
    longest = trained_positions(config)
    rope = getattr(config, "rope_parameters", None)
    if not rope:
        return longest
    if rope.get("rope_type") in ("dynamic", "longrope"):
        return rope.get("original_max_position_embeddings", longest)
    return None
