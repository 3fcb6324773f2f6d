"""vLLM weight sync: the policy's weights as the server takes them. The live model is only read."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor
from transformers import PreTrainedModel

from grpo_runtime.pretrained import base_of

from ..logprobs import completion_logits, token_log_probs
from .parallel import full_tensor, shard_like, weights_set_to
from .param_names import NameOf, unwrapped, unwrapped_names

KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and the like change the frozen weights.


class PolicyWeights:
    longest_probe = 32

    def __init__(self, model: PreTrainedModel, name_of: NameOf, bf16: bool) -> None:
        self.model, self.name_of, self.bf16 = model, name_of, bf16
        self.causal_lm = base_of(model)
        self.is_fp32 = not bf16 and all(weight.element_size() >= 4 for weight in model.parameters())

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
                down_rI = torch.cat([full_tensor(layer.lora_A[key].weight) for key in active])
                up_Or = torch.cat([full_tensor(layer.lora_B[key].weight) * layer.scaling[key] for key in active], dim=1)
                adapter[str(self.name_of(path))] = down_rI.cpu(), up_Or.cpu()
        return adapter

    def merged(self) -> Iterator[tuple[str, Tensor]]:
        """A tied weight goes under each of its names, since the engine may hold a copy for each."""
        with unwrapped(self.model):
            unwrapped_names(self.model, self.name_of)
            layers, state = self.adapted_layers(), self.model.state_dict(keep_vars=True)
        for name, tensor in state.items():
            path = next((path for path in layers if name.startswith(f"{path}.")), None)
            if path is None and (bare := self.name_of(name)):
                yield bare, full_tensor(tensor).cpu()
            elif path and tensor is next(layers[path].get_base_layer().parameters()):
                for key, value in merged_copy(layers[path]).state_dict().items():
                    yield f"{self.name_of(path)}.{key}", value

    @torch.no_grad()
    def log_probs(self, tokens: list[int]) -> list[float]:
        logits_BTV, tokens_BT = completion_logits(self.model, [tokens[:1]], [tokens[1:]], self.bf16, None)
        return token_log_probs(logits_BTV, tokens_BT, temperature=1.0)[0][0].tolist()

    @contextmanager
    def perturbed(self, fraction: float) -> Iterator[None]:
        generator, weights = torch.Generator().manual_seed(0), {}
        for name, weight in self.model.named_parameters():
            if weight.requires_grad:
                noise = torch.randn(weight.shape, generator=generator).to(weight.device, weight.dtype)
                weights[name] = weight.detach() * (1 - fraction) + shard_like(weight, noise) * fraction
        with weights_set_to(self.model, weights):
            yield


def merged_copy(layer: Any) -> Any:
    """Merging the live layer and unmerging it would round its frozen weights twice at every sync."""
    copies = {id(weight): full_tensor(weight).to("cpu", torch.float32, copy=True) for weight in layer.parameters()}
    layer = deepcopy(layer, {key: torch.nn.Parameter(value, requires_grad=False) for key, value in copies.items()})
    for each in reversed([each for each in layer.modules() if isinstance(each, BaseTunerLayer)]):
        each.merge()
    return layer.get_base_layer()
