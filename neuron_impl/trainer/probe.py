"""Finding out whether a model can be packed, by comparing with its forward pass. There is no list of models."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig

from ..backends import NotStaticError
from ..backends.eager import EagerBackend
from ..model.policy import Policy
from ..packing.buckets import RowShape
from ..packing.pack import build_row, plan_rows
from ..parallel.layout import Placement
from ..parallel.process_group import Ranks
from ..sampling.decode import Decoder, Wave
from ..sampling.kv_cache import DecodeLayout
from ..topology import Topology
from ..torch_private import TorchDispatchMode, is_mutating, tree_map
from ..types import ModelFacts, PackedRow

# A real window is thousands of tokens. It is narrowed for the probe, so that a few tokens reach past it.
WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "floor_scale")
NARROW_WINDOW = 4
PROMPT_LENGTH, COMPLETION_LENGTH = 7, 3
SHAPE = RowShape(tokens=16, targets=8, block=4, history=12)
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
    vocabulary = model.get_input_embeddings().weight.shape[0]
    tokens = torch.randint(
        vocabulary, (PROMPT_LENGTH + 2 * COMPLETION_LENGTH,), generator=torch.Generator().manual_seed(0)
    )
    prompt, *completions = (part.tolist() for part in tokens.split([PROMPT_LENGTH, *[COMPLETION_LENGTH] * 2]))
    on_cpu = Placement(Ranks(Topology()), EagerBackend(use_cpu=True))
    plain = Policy(model, on_cpu, packed=False, bf16=False, logit_chunk_tokens=SHAPE.targets)
    name, reason = class_name_of(model), ""

    small = sum(weight.numel() for weight in model.parameters()) <= MAX_WEIGHTS_IN_FP64
    for dtype, tolerance in [(torch.float64, 1e-8), (torch.float32, 1e-3)][0 if small else 1 :]:
        with narrow_windows(model.config), Upcast(dtype):
            try:
                with plain.running():
                    logits_BLV = plain.plain_logits(torch.tensor([prompt + tokens for tokens in completions]))
                    prompt_logits_LV = plain.plain_logits(torch.tensor([prompt]))[0]
            except Exception as error:  # Some operators have no fp64 form.
                reason = f"{type(error).__name__}: {error}"
                continue
            if differ(logits_BLV[:, :PROMPT_LENGTH], prompt_logits_LV, tolerance):
                raise ValueError(f"{name} is not causal: its logits depend on later tokens. Load it as a decoder.")
            try:
                packed = Policy(model, on_cpu, packed=True, bf16=False, logit_chunk_tokens=SHAPE.targets)
                values = compare_packed(packed, prompt, completions, logits_BLV[:, PROMPT_LENGTH - 1 : -1], tolerance)
            except Exception as error:  # A model may fail in any way on a mask or a cache that is not its own.
                reason, values = f"{type(error).__name__}: {error}", 0
        token_bytes = values * value_bytes or 4 * logits_BLV.shape[-1]
        return ModelFacts(values > 0, "" if values else reason, token_bytes, position_limit(model.config), vocabulary)
    raise ValueError(f"{name} cannot be trained: its forward pass fails on plain token ids ({reason}).")


def compare_packed(
    policy: Policy, prompt: list[int], completions: list[list[int]], expected_GTV: Tensor, tolerance: float
) -> int:
    """Score packed, then decode from the cache. Gives the values that the KV cache holds for each token."""
    row = probe_row([prompt] * len(completions), completions)
    with policy.running():
        log_probs_T, _ = policy(row, torch.ones(1))
    log_probs_GTV = expected_GTV.log_softmax(-1)
    expected_GT = log_probs_GTV.gather(-1, torch.tensor(completions)[..., None])
    scale = expected_GTV.std().item()
    if differ(log_probs_T[: expected_GT.numel()], expected_GT.flatten(), tolerance, scale):
        raise ValueError("its packed log-probs differ from those of its forward pass")

    wave = Wave(torch.tensor([len(prompt) - 1]), torch.zeros(len(completions), COMPLETION_LENGTH, 2), torch.ones(1))
    prompt_caches, completion_caches = Decoder(policy).prefill(torch.tensor([[*prompt, 0]]), wave)
    inputs_GT = torch.tensor([[prompt[-1], *tokens[:-1]] for tokens in completions])
    for step in range(COMPLETION_LENGTH):
        layout = DecodeLayout(prompt_caches, completion_caches, wave.cached_P, torch.tensor([step]))
        ids_G1 = inputs_GT[:, step, None]
        with policy.running():
            logits_GV = policy.logits(
                policy.hidden(ids_G1, torch.full_like(ids_G1, len(prompt) - 1 + step), layout)[:, 0]
            )
        completion_caches = layout.stored
        if differ(logits_GV, expected_GTV[:, step], tolerance, scale):
            raise ValueError("its logits from the static KV cache differ from those of its forward pass")
    return sum(states.numel() for layer in completion_caches for states in layer) // (
        len(completions) * COMPLETION_LENGTH
    )


def probe_row(prompts: list[list[int]], completions: list[list[int]]) -> PackedRow:
    return build_row(plan_rows(prompts, completions, SHAPE)[0], prompts, completions, SHAPE)


def check_static(policy: Policy) -> None:
    """Refuse now, and not at the first step, a model that the back end cannot make a program of."""
    row, temperature_1 = policy.backend.upload((probe_row([[0, 0]], [[0]]), torch.ones(1)))

    def score() -> None:
        with policy.running():
            policy(row, temperature_1)

    try:
        policy.backend.check_static(score)
    except NotStaticError as error:
        raise NotStaticError(f"{class_name_of(policy.model)} cannot be trained on this back end. {error}") from error


def class_name_of(model: Any) -> str:
    return type(model.get_base_model() if hasattr(model, "get_base_model") else model).__name__


def differ(found: Tensor, expected: Tensor, tolerance: float, scale: float | None = None) -> bool:
    return not (found - expected).abs().max() <= tolerance * (scale or expected.std().item())


@contextmanager
def one_layer_of_weights(model: Any) -> Iterator[None]:
    """Give each layer the weights of the first of its kind, so that the others are never read from their file."""
    first: dict[tuple[Any, ...], Tensor] = {}
    stored = {weight: weight.data for weight in model.parameters()}
    for name, weight in model.named_parameters():
        weight.data = first.setdefault((re.sub(r"\d+", "", name, count=1), weight.shape, weight.dtype), weight.data)
    try:
        yield
    finally:
        for weight, data in stored.items():
            weight.data = data


@contextmanager
def narrow_windows(model_config: PretrainedConfig) -> Iterator[None]:
    config = model_config.get_text_config()
    before = {name: vars(config)[name] for name in WINDOW_SETTINGS if isinstance(vars(config).get(name), int)}
    vars(config).update({name: min(size, NARROW_WINDOW) for name, size in before.items()})
    try:
        yield
    finally:
        vars(config).update(before)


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
