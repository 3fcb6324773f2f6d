"""The policy's weights as an inference engine takes them: gathered and merged on the host, one layer at a time."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from ..parallel.layout import Placement
from ..param_names import NameOf, Wrappers, own_names

# The other ways to start an adapter, such as PiSSA, take its first value out of the base.
STARTS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


@dataclass
class Export:
    """Every rank makes the same calls, and only the first gets tensors. The live model is only read."""

    model: Any
    placement: Placement
    name_of: NameOf

    @property
    def causal_lm(self) -> Any:
        return self.model.get_base_model() if hasattr(self.model, "get_base_model") else self.model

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
            if config.init_lora_weights not in STARTS_THAT_KEEP_THE_BASE:
                return f"init_lora_weights={config.init_lora_weights!r} has changed the base"
        return None

    def adapter(self) -> dict[str, tuple[Tensor, Tensor]]:
        """In one read of the device. Several active adapters are one of their summed rank."""
        pairs = {path: own for path, layer in outermost_adapted(self.model) if (own := lora_pairs(layer))}
        matrices = [matrix for own in pairs.values() for pair in own for matrix in pair[:2]]
        on_host = dict(zip(matrices, self.placement.for_saving(matrices), strict=False))
        return {
            str(self.name_of(path)): (
                torch.cat([on_host[down] for down, _, _ in own]),
                torch.cat([on_host[up] * scale for _, up, scale in own], dim=1),
            )
            for path, own in pairs.items()
            if on_host
        }

    def merged(self) -> Iterator[tuple[str, Tensor]]:
        """A tied weight goes under each of its names, since the engine may hold a copy for each."""
        with Wrappers(self.model).left_out():
            own_names(self.model, self.name_of)
            state, layers = self.model.state_dict(keep_vars=True), dict(outermost_adapted(self.model))
        homes = {f"{path}.{key}": path for path, layer in layers.items() for key in layer.state_dict(keep_vars=True)}
        for name, tensor in state.items():
            if name not in homes:
                if own := self.name_of(name):
                    yield from ((own, whole) for whole in self.placement.for_saving([tensor]))
            elif (layer := layers.pop(homes[name], None)) is not None:
                home = self.name_of(homes[name])
                yield from ((f"{home}.{key}", value) for key, value in self.merged_layer(layer).items())

    @torch.no_grad()
    def merged_layer(self, layer: Any) -> dict[str, Tensor]:
        """PEFT merges a copy in fp32, so every kind of adapter comes out as PEFT means it."""
        tensors = [*layer.parameters(), *layer.buffers()]
        if not (wholes := self.placement.for_saving(tensors)):
            return {}
        copies = {
            id(tensor): torch.nn.Parameter(whole.to(torch.promote_types(whole.dtype, torch.float32), copy=True), False)
            for tensor, whole in zip(tensors, wholes, strict=True)
        }
        del wholes
        merging = deepcopy(layer, copies)
        while isinstance(merging, BaseTunerLayer):
            merging.merge()
            merging = merging.base_layer
        return merging.state_dict()


def outermost_adapted(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(module, BaseTunerLayer):
        yield path, module
    else:
        for key, child in module.named_children():
            yield from outermost_adapted(child, f"{path}.{key}".lstrip("."))


def lora_pairs(layer: Any) -> list[tuple[Tensor, Tensor, float]]:
    active = [key for key in layer.active_adapters if key in getattr(layer, "lora_A", ())]
    return [(layer.lora_A[key].weight, layer.lora_B[key].weight, layer.scaling[key]) for key in active]
