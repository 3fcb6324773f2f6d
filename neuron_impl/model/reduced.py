"""Making a model cheap to probe. Each context changes the model in place, and puts it back."""

import re
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PretrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer

from ..parallel.layout import move
from ..param_names import innermost
from ..torch_private import buffers_of, parameters_of, submodules_of

# A real window is thousands of tokens. It is narrowed for the probe, so that a few tokens reach past it.
WINDOW_SETTINGS = ("sliding_window", "attention_chunk_size", "floor_scale")
NARROW_WINDOW = 4
INIT_STD = 0.02


@contextmanager
def narrow_windows(model_config: PretrainedConfig) -> Iterator[None]:
    config = model_config.get_text_config()
    before = {name: vars(config)[name] for name in WINDOW_SETTINGS if isinstance(vars(config).get(name), int)}
    vars(config).update({name: min(size, NARROW_WINDOW) for name, size in before.items()})
    try:
        yield
    finally:
        vars(config).update(before)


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
def first_layers(model: Any) -> Iterator[None]:
    """Up to the last new kind of layer, and one more, so that a gradient passes through every kind."""
    layer_types = getattr(model.config.get_text_config(), "layer_types", None) or ()
    stacks = [
        submodules_of(stack)
        for stack in model.modules()
        if isinstance(stack, torch.nn.ModuleList)
        and any(isinstance(innermost(layer), GradientCheckpointingLayer) for layer in stack)
    ]
    with restored(stacks):
        for stack in stacks:
            kinds = [(kind_of(layer), *layer_types[index : index + 1]) for index, layer in enumerate(stack.values())]
            for key in list(stack)[max(map(kinds.index, kinds)) + 2 :]:
                del stack[key]
        yield


def kind_of(layer: torch.nn.Module) -> Hashable:
    return *map(type, layer.modules()), *((weight.shape, weight.requires_grad) for weight in layer.parameters())


@contextmanager
def trial_weights(model: Any, dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """New parameters. Trainable zeros become random, as LoRA's B = 0 would hide the gradient of A."""
    generator = torch.Generator().manual_seed(0)
    trainable = {name for name, weight in model.named_parameters() if weight.requires_grad}

    def trial(name: str, tensor: Tensor) -> Tensor:
        if name in trainable and not tensor.any():
            tensor = INIT_STD * torch.randn(tensor.shape, generator=generator)
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    with restored([store(module) for module in model.modules() for store in (parameters_of, buffers_of)]):
        move(model, trial, always=True)
        yield


def buffers_kept(model: Any) -> AbstractContextManager[None]:
    """A forward pass may replace a buffer with a copy in the type that it is run in."""
    return restored([buffers_of(module) for module in model.modules()])


@contextmanager
def restored(stores: list[dict[str, Any]]) -> Iterator[None]:
    before = list(map(dict, stores))
    try:
        yield
    finally:
        for store, entries in zip(stores, before, strict=True):
            store.update(entries)
