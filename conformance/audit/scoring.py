"""The oracle's passes through a real model, one row at a time, so that memory does not grow with the batch.

The weights stay as the run had them. In the exact precision each is widened as it is used, and each layer is recomputed
in the backward pass, so no wide copy of the model is ever held.
"""

import inspect
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from ..fixtures.observation import Sequences
from ..oracle import load as oracle
from ..trace.folder import Tensors
from ..trace.format import Header

# "rounded" is as the run computed, and "bf16" as a sampler such as vLLM may have.
Precision = Literal["exact", "rounded", "bf16"]
CHUNK_VALUES = 2**22  # Of the logits that a softmax takes at once
# These read a few of a tensor's values, or none.
NOT_WIDENED = {"__get__", "__set__", "__getitem__", "embedding", "size", "dim", "numel", "is_floating_point", "stride"}


class Scores(NamedTuple):
    log_probs_T: Tensor
    entropy_T: Tensor
    router_logits: tuple[Tensor, ...]  # Of each layer, if the run has a balancing loss


class Widened(TorchFunctionMode):
    """Computes in `dtype`, whatever the weights are stored in and the model asks for."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")

        def widen(value: Any) -> Any:
            if isinstance(value, torch.dtype) and value.is_floating_point:
                return self.dtype
            is_narrow = isinstance(value, Tensor) and value.dtype != self.dtype and value.is_floating_point()
            return value.to(self.dtype) if is_narrow and name not in NOT_WIDENED else value

        if func is Tensor.float:
            return args[0].to(self.dtype)
        result = func(*map(widen, args), **{key: widen(value) for key, value in (kwargs or {}).items()})
        return result.to(self.dtype) if name == "embedding" else result


class Scorer:
    def __init__(self, model: Any, header: Header, router_coef: float) -> None:
        self.model, self.header, self.router_coef = model, header, router_coef
        self.causal_lm = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.trainable = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.versions: dict[str, Tensors] = {}
        self.in_place = ""
        self.cache: dict[tuple[str, Precision, Sequences], Scores] = {}
        self.temperature, self.step, self.dropout = 1.0, 0, list[str]()
        self.precision: Precision = "exact"
        # Activated LoRA's hooks are gone by the time that a layer would be recomputed.
        if not (header.model.peft_config or {}).get("alora_invocation_tokens"):
            for layer in (each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)):
                layer.forward = partial(self.recomputed, layer.forward)

    def begin(self, step: int, versions: dict[str, Tensors], temperature: float, dropout: list[str]) -> None:
        """`versions` has the trainable weights of the "current" policy, and of others."""
        self.step, self.versions, self.temperature, self.dropout = step, versions, temperature, dropout
        self.in_place, self.cache = "", {}
        self.use("current")
        has_half_weights = any(weight.itemsize < 4 for weight in self.model.parameters())
        self.is_fp32 = self.header.precision == "fp32" and not has_half_weights

    @property
    def wide(self) -> torch.dtype:
        return torch.float64 if self.is_fp32 else torch.float32

    def use(self, version: str, widened: bool = False) -> None:
        """`widened` is for a gradient, which has the type of its weight."""
        if self.in_place != (key := version + " widened" * widened):
            for name, weight in self.trainable.items():
                value = self.versions[version][name]
                weight.grad, weight.data = None, value.to(weight.device, self.wide if widened else value.dtype)
            self.in_place = key

    def computing(self) -> AbstractContextManager[Any]:
        if self.precision == "exact":
            return Widened(self.wide)
        # bf16 stands in for fp16, whose gradient needs scaling, and for TF32. It is coarser than both.
        is_cast = self.precision == "bf16" or self.header.precision != "fp32"
        return torch.autocast(self.model.device.type, torch.bfloat16, cache_enabled=False) if is_cast else nullcontext()

    def recomputed(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        in_backward = self.computing() if self.precision == "exact" else nullcontext()  # Autocast is put back anyway.
        call = partial(forward, **kwargs)
        return checkpoint(call, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), in_backward))

    @contextmanager
    def passing(self, row: Sequences, precision: Precision) -> Iterator[None]:
        """The run's dropout cannot be drawn again. So the rounded pass draws its own, and the bounds allow it."""
        self.precision = precision
        dropping = (
            [module for name, module in self.model.named_modules() if name in self.dropout] if self.dropout else []
        )
        torch.manual_seed(zlib.crc32(repr((self.step, row)).encode()))
        for module in dropping:
            module.training = precision != "exact" and self.in_place.startswith("current")
        with self.computing():
            yield

    def forward(self, row: Sequences, precision: Precision) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The logits that predict each token of the completion, and the routers'."""
        prompt, completion = row
        inputs: dict[str, Any] = {"input_ids": torch.tensor([prompt + completion], device=self.model.device)}
        if "logits_to_keep" in inspect.signature(type(self.causal_lm).forward).parameters:
            inputs["logits_to_keep"] = len(completion) + 1
        inputs |= {"output_router_logits": True} if self.router_coef else {}
        with self.passing(row, precision):
            output = self.model(**inputs, use_cache=False)
        return output.logits[0, -len(completion) - 1 : -1], tuple(output.router_logits) if self.router_coef else ()

    def scores_from(self, logits_TV: Tensor, row: Sequences, routers: tuple[Tensor, ...]) -> Scores:
        def of_chunk(chunk_TV: Tensor, chunk_T: Tensor) -> tuple[Tensor, Tensor]:
            chunk_TV = chunk_TV.to(torch.promote_types(chunk_TV.dtype, torch.float32))
            return oracle.module("logprobs").token_log_probs(chunk_TV, chunk_T, self.temperature)

        call = partial(checkpoint, of_chunk, use_reentrant=False) if logits_TV.requires_grad else of_chunk
        found = [call(*chunk) for chunk in chunks_of(logits_TV, torch.tensor(row[1], device=logits_TV.device))]
        return Scores(torch.cat([each[0] for each in found]), torch.cat([each[1] for each in found]), routers)

    @torch.no_grad()
    def logits(self, row: Sequences, precision: Precision, version: str = "current") -> Tensor:
        """Its scores are kept on the way."""
        self.use(version)
        logits_TV, routers = self.forward(row, precision)
        found = self.scores_from(logits_TV, row, routers)
        on_host = Scores(found.log_probs_T.cpu(), found.entropy_T.cpu(), tuple(each.cpu() for each in routers))
        self.cache[version, precision, row] = on_host
        return logits_TV

    def scores(self, row: Sequences, precision: Precision, version: str = "current") -> Scores:
        if (version, precision, row) not in self.cache:
            self.logits(row, precision, version)
        return self.cache[version, precision, row]

    def balancing_loss(self, router_logits: list[tuple[Tensor, ...]]) -> Tensor:
        """The model's own, over the tokens of these rows."""
        layers = tuple(map(torch.cat, zip(*router_logits, strict=True)))
        function = sys.modules[type(self.causal_lm).__module__].load_balancing_loss_func
        top_k = self.causal_lm.config.get_text_config().num_experts_per_tok
        return self.router_coef * function(layers, layers[0].shape[-1], top_k)

    def gradient(self, rows: list[tuple[Sequences, Scores]], precision: Precision) -> dict[str, Tensor]:
        """Each row comes with the gradient of the loss by its scores."""
        self.use("current", widened=precision == "exact")
        for row, (by_log_prob_T, by_entropy_T, by_routers) in rows:
            outer = [by_log_prob_T, by_entropy_T, *by_routers]
            if any(each.any() for each in outer):
                logits_TV, routers = self.forward(row, precision)
                log_probs_T, entropy_T, _ = self.scores_from(logits_TV, row, routers)
                del logits_TV
                pairs = zip([log_probs_T, entropy_T, *routers], outer, strict=True)
                terms = [(value * by.to(value)).sum() for value, by in pairs if by.any() and value.requires_grad]
                if terms:
                    torch.stack([term.to(log_probs_T) for term in terms]).sum().backward()
        found = {name: weight.grad for name, weight in self.trainable.items() if weight.grad is not None}
        for weight in self.trainable.values():
            weight.grad = None
        return found


def chunks_of(logits_TV: Tensor, *others_T: Tensor) -> Iterator[tuple[Tensor, ...]]:
    size = max(CHUNK_VALUES // logits_TV.shape[-1], 1)
    return zip(logits_TV.split(size), *(each.split(size) for each in others_T), strict=True)
