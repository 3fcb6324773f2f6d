"""Faster forward passes for plain linear layers and their LoRA adapters, in eager mode. A compiler finds its own."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from torch import Tensor
from torch.nn.functional import linear

from ..kernels import onednn
from ..torch_private import has_hooks, onednn_linear, packed_for_onednn

SMALLEST_FOR_ONEDNN = 16  # Of a matrix's sides

Product = Callable[[Tensor, Tensor, Tensor | None], Tensor]
Forwards = dict[torch.nn.Module, Callable[[Tensor], Tensor]]


class Weights(NamedTuple):
    """The layer gives inputs x (`weight` + `scaling` x `up` x `down`)' + `bias`."""

    weight: Tensor
    bias: Tensor | None
    down: Tensor | None = None
    up: Tensor | None = None
    scaling: float = 1.0

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in self[:4] if isinstance(each, Tensor)]


def runs_as_written(module: torch.nn.Module, kind: type) -> bool:
    return type(module) is kind and "forward" not in vars(module)


def is_bypassable(module: Any) -> bool:
    return runs_as_written(module, torch.nn.Linear) and not has_hooks(module)


def weights_of(module: Any) -> Weights | None:
    """None for a layer that does anything more, such as DoRA, or whose parts are watched by hooks."""
    if runs_as_written(module, torch.nn.Linear):
        return Weights(module.weight, module.bias)
    if not runs_as_written(module, lora.Linear) or module.disable_adapters or module.merged or module.lora_variant:
        return None
    if len(names := [name for name in module.active_adapters if name in module.lora_A]) != 1:
        return None
    base, down, up = module.base_layer, module.lora_A[names[0]], module.lora_B[names[0]]
    if not all(map(is_bypassable, (base, down, up))) or up.bias is not None:
        return None
    return Weights(base.weight, base.bias, down.weight, up.weight, module.scaling[names[0]])


def plain_layers(module: torch.nn.Module, half: torch.dtype | None) -> Iterator[tuple[torch.nn.Module, Weights]]:
    """A subclass of tensors, such as a sharded or a quantized one, has products of its own."""
    if (weights := weights_of(module)) is None:
        for child in module.children():
            yield from plain_layers(child, half)
    elif all(type(each) is torch.nn.Parameter and (half or each.dtype == torch.float32) for each in weights.tensors):
        yield module, weights


def forward(layer: Any, product: Product, half: torch.dtype | None, weights: Weights, inputs: Tensor) -> Tensor:
    """PEFT would cast the inputs three times, and pass over the outputs twice more."""
    # A model may leave autocast for a layer, and an expert may get no token.
    is_as_planned = torch.is_autocast_enabled(inputs.device.type) if half else inputs.dtype == torch.float32
    if not (is_as_planned and inputs.numel()):
        return type(layer).forward(layer, inputs)
    if weights.down is None and product is onednn_linear:  # In decoding, where even a view counts
        return product(inputs, weights.weight, weights.bias)
    inputs_NI = (inputs.to(half) if half else inputs).reshape(-1, inputs.shape[-1])
    outputs_NO = product(inputs_NI, weights.weight, weights.bias)
    if weights.down is not None and weights.up is not None:
        outputs_NO = torch.addmm(outputs_NO, linear(inputs_NI, weights.down), weights.up.T, alpha=weights.scaling)
    return outputs_NO.view(*inputs.shape[:-1], -1)


class LinearLayers:
    """Those of a model as it now stands."""

    def __init__(self, model: torch.nn.Module, half: torch.dtype | None) -> None:
        self.half, self.layers = half, dict(plain_layers(model, half))

    def suits_onednn(self, weight: Tensor) -> bool:
        return not self.half and min(weight.shape) >= SMALLEST_FOR_ONEDNN and onednn.is_usable(weight.device)

    def for_training(self) -> Forwards:
        forwards = Forwards()
        for layer, weights in self.layers.items():
            product = onednn.Linear.apply if self.suits_onednn(weights.weight) else linear
            forwards[layer] = partial(forward, layer, product, self.half, weights)
        return forwards

    def bytes_to_decode(self) -> int:
        """Of the copies that `for_decoding` may make."""
        dtype = self.half or torch.float32
        matrices = [each.weight for each in self.layers.values() if not self.half or each.weight.dtype != dtype]
        return sum(matrix.numel() for matrix in matrices) * dtype.itemsize

    @torch.no_grad()
    def for_decoding(self, may_copy: bool) -> tuple[Forwards, list[Tensor]]:
        """Does once what every token would do again. Also gives the tensors that it has made."""
        forwards, made = Forwards(), list[Tensor]()
        for layer, given in self.layers.items():
            product, weights = self.prepared(given, may_copy)
            forwards[layer] = partial(forward, layer, product, self.half, weights)
            made += [each for each in weights.tensors if not any(each is other for other in given.tensors)]
        return forwards, made

    def prepared(self, weights: Weights, may_copy: bool) -> tuple[Product, Weights]:
        weight, bias, down, up, scaling = weights
        if half := self.half:  # Not merged, since in 16 bits the sum would round a small update away
            bias, down, up = (None if each is None else each.to(half) for each in (bias, down, up))
            return linear, Weights(weight.to(half) if may_copy else weight, bias, down, up, scaling)
        if may_copy and down is not None and up is not None:
            weights = Weights(torch.addmm(weight, up, down, alpha=scaling), bias)
        if not self.suits_onednn(weight):
            return linear, weights
        return onednn_linear, weights._replace(weight=packed_for_onednn(weights.weight)) if may_copy else weights
