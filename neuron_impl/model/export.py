"""The policy's weights as an inference engine takes them: gathered and merged on the host, one layer at a time."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from grpo_runtime.pretrained import base_of

from ..parallel.layout import Placement
from ..param_names import Wrappers, outermost_adapted, unwrapped_names

# The other ways to start an adapter, such as PiSSA, take its first value out of the base.
INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


@dataclass
class WeightExport:
    """Every rank makes the same calls, and only rank 0 gets tensors. The live model is only read."""

    model: Any
    placement: Placement

    def name_of(self, name: str) -> str | None:
        return self.placement.name_of(name)

    @property
    def causal_lm(self) -> Any:
        return base_of(self.model)

    def beyond_an_adapter(self) -> str | None:
        layers = dict(outermost_adapted(self.model))
        matrices = {matrix for layer in layers.values() for pair in lora_pairs(layer) for matrix in pair[:2]}
        for path, layer in layers.items():
            if type(layer) is not lora.Linear or layer.lora_variant or layer is self.causal_lm.get_output_embeddings():
                return f"{self.name_of(path)} has an adapter that vLLM does not take"
        for name, weight in self.model.named_parameters():
            if weight.requires_grad and weight not in matrices:
                return f"{self.name_of(name)} is trained, and is no part of a LoRA adapter"
        for config in self.model.peft_config.values():
            if config.init_lora_weights not in INITS_THAT_KEEP_THE_BASE:
                return f"init_lora_weights={config.init_lora_weights!r} has changed the base"
        return None

    def adapter(self) -> dict[str, tuple[Tensor, Tensor]]:
        """In one read of the device. Several active adapters are one of their summed rank."""
        pairs = {path: adapters for path, layer in outermost_adapted(self.model) if (adapters := lora_pairs(layer))}
        matrices = [matrix for adapters in pairs.values() for pair in adapters for matrix in pair[:2]]
        on_host = dict(zip(matrices, self.placement.gather_for_saving(matrices), strict=False))
        return {
            str(self.name_of(path)): (
                torch.cat([on_host[down] for down, _, _ in adapters]),
                torch.cat([on_host[up] * scale for _, up, scale in adapters], dim=1),
            )
            for path, adapters in pairs.items()
            if on_host
        }

    def merged(self) -> Iterator[tuple[str, Tensor]]:
        """A tied weight goes under each of its names, since the engine may hold a copy for each."""
        with Wrappers(self.model).left_out():
            unwrapped_names(self.model, self.name_of)
            state, layers = self.model.state_dict(keep_vars=True), dict(outermost_adapted(self.model))
        layer_paths = {
            f"{path}.{key}": path for path, layer in layers.items() for key in layer.state_dict(keep_vars=True)
        }
        for name, tensor in state.items():
            if name not in layer_paths:
                if unwrapped := self.name_of(name):
                    yield from ((unwrapped, full) for full in self.placement.gather_for_saving([tensor]))
            elif (layer := layers.pop(layer_paths[name], None)) is not None:
                layer_name = self.name_of(layer_paths[name])
                yield from ((f"{layer_name}.{key}", value) for key, value in self.merged_layer(layer).items())

    @torch.no_grad()
    def merged_layer(self, layer: Any) -> dict[str, Tensor]:
        """PEFT merges a copy in fp32, so every kind of adapter comes out as PEFT means it."""
        tensors = [*layer.parameters(), *layer.buffers()]
        if not (full_tensors := self.placement.gather_for_saving(tensors)):
            return {}
        copies = {
            id(tensor): torch.nn.Parameter(full.to(torch.promote_types(full.dtype, torch.float32), copy=True), False)
            for tensor, full in zip(tensors, full_tensors, strict=True)
        }
        del full_tensors
        merging = deepcopy(layer, copies)
        while isinstance(merging, BaseTunerLayer):
            merging.merge()
            merging = merging.base_layer
        return merging.state_dict()


def lora_pairs(layer: Any) -> list[tuple[Tensor, Tensor, float]]:
    active = [key for key in layer.active_adapters if key in getattr(layer, "lora_A", ())]
    return [(layer.lora_A[key].weight, layer.lora_B[key].weight, layer.scaling[key]) for key in active]
