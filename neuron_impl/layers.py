"""The model's decoder layers. Most are alike, so what is compiled for one serves for the others."""

from collections.abc import Iterable

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

OUTSIDE = -1
LEAST_REPEATS = 3  # Each graph has a fixed cost, which fewer would not repay.


def layers_of_weights(model: torch.nn.Module, weights: Iterable[Tensor]) -> list[int]:
    layers = (module for module in model.modules() if isinstance(module, GradientCheckpointingLayer))
    layer_of = {weight: index for index, layer in enumerate(layers) for weight in layer.parameters()}
    return [layer_of.get(weight, OUTSIDE) for weight in weights]
