"""The policy's weights as an inference engine takes them. The live model is only read."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from types import SimpleNamespace
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor

from ..logprobs import score, weights_set_to
from .parallel import placed_like, whole
from .param_names import own_names, unwrapped

KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and the like change the frozen weights.


class Export:
    longest_probe = 32

    def __init__(self, model: Any, name_of: Callable[[str], str | None], config: Any) -> None:
        self.model, self.name_of, self.config = model, name_of, config
        self.causal_lm = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.is_fp32 = not config.bf16 and all(weight.element_size() >= 4 for weight in model.parameters())

    def adapted_layers(self) -> dict[str, Any]:
        return {path: layer for path, layer in self.model.named_modules() if isinstance(layer, BaseTunerLayer)}

    def beyond_an_adapter(self) -> str | None:
        layers = self.adapted_layers().values()
        if not all(type(layer) is lora.Linear and not layer.lora_variant for layer in layers):
            return "the adapter is not plain LoRA on linear layers"
        if self.causal_lm.get_output_embeddings() in layers:
            return "the output head is adapted"
        matrices = {each.weight for layer in layers for each in (*layer.lora_A.values(), *layer.lora_B.values())}
        if any(weight.requires_grad and weight not in matrices for weight in self.model.parameters()):
            return "weights outside of a LoRA adapter are trained"
        if any(each.init_lora_weights not in KEEP_THE_BASE for each in self.model.peft_config.values()):
            return "init_lora_weights has changed the base"
        return None

    def adapter(self) -> dict[str, tuple[Tensor, Tensor]]:
        adapter = {}
        for path, layer in self.adapted_layers().items():
            if active := [key for key in layer.active_adapters if key in layer.lora_A]:
                down_rI = torch.cat([whole(layer.lora_A[key].weight) for key in active])
                up_Or = torch.cat([whole(layer.lora_B[key].weight) * layer.scaling[key] for key in active], dim=1)
                adapter[str(self.name_of(path))] = down_rI.cpu(), up_Or.cpu()
        return adapter

    def merged(self) -> Iterator[tuple[str, Tensor]]:
        """A tied weight goes under each of its names, since the engine may hold a copy for each."""
        with unwrapped(self.model):
            own_names(self.model, self.name_of)
            layers, state = self.adapted_layers(), self.model.state_dict(keep_vars=True)
        for name, tensor in state.items():
            path = next((path for path in layers if name.startswith(f"{path}.")), None)
            if path is None and (own := self.name_of(name)):
                yield own, whole(tensor).cpu()
            elif path and tensor is layers[path].get_base_layer().weight:
                for key, value in merged_copy(layers[path]).state_dict().items():
                    yield f"{self.name_of(path)}.{key}", value

    @torch.no_grad()
    def log_probs(self, tokens: list[int]) -> list[float]:
        config = SimpleNamespace(temperature=1.0, bf16=self.config.bf16)
        return score(self.model, [tokens[:1]], [tokens[1:]], config, {})[0][0].tolist()

    @contextmanager
    def perturbed(self, share: float) -> Iterator[None]:
        generator, weights = torch.Generator().manual_seed(0), {}
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                noise = torch.randn(weight.shape, generator=generator).to(weight.device, weight.dtype)
                weights[name] = weight.detach() * (1 - share) + placed_like(weight, noise) * share
        with weights_set_to(self.model, weights):
            yield


def merged_copy(layer: Any) -> Any:
    """Merging the live layer and unmerging it would round its frozen weights twice at every sync."""
    copies = {id(weight): whole(weight).to("cpu", torch.float32, copy=True) for weight in layer.parameters()}
    layer = deepcopy(layer, {key: torch.nn.Parameter(value, requires_grad=False) for key, value in copies.items()})
    for each in reversed([each for each in layer.modules() if isinstance(each, BaseTunerLayer)]):
        each.merge()
    return layer.get_base_layer()
