"""Activation checkpointing that saves memory under a compiler too.

A compiler merges a recomputation with its original, and runs independent chunks side by side. XLA on a CPU does so
even across an optimization barrier. So the order is forced through the data, which no compiler can ignore.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from .wrapping import forwards_wrapped


def zero_after(tensor: Tensor) -> Tensor:
    """0, which cannot be known until `tensor` is. NaN if that has gone wrong already."""
    total = tensor.detach().sum(dtype=torch.float32)
    return torch.where(total == total, 0, total)


class OrderedAfter(torch.autograd.Function):
    """`value`, once `earlier` is computed. In the backward pass the order is reversed."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, earlier: Tensor) -> Tensor:
        ctx.shape = earlier.shape
        return value + zero_after(earlier)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, zero_after(gradient).expand(ctx.shape)


def with_fused_backward(function: Callable[..., Tensor], chunks: Iterable[tuple[Tensor, ...]]) -> list[Tensor]:
    """Take each chunk's gradient while its logits are still there, so that they need not be computed again.

    `function` must depend on each token's hidden state alone, and only the first row of its result gets a gradient.
    """
    results, grad_TD = [], None
    for hidden_TD, *rest in chunks:
        start_TD = hidden_TD.detach() if grad_TD is None else hidden_TD.detach() + zero_after(grad_TD)
        values = function(start_TD.requires_grad_(), *rest)
        (grad_TD,) = torch.autograd.grad(values[0].sum(), start_TD)
        zero_T = ((hidden_TD - hidden_TD.detach()) * grad_TD).sum(-1)  # With that gradient
        results.append(torch.cat([values[:1].detach() + zero_T, values[1:].detach()]))
    return results


@dataclass
class Recompute:
    precision: Callable[[], AbstractContextManager[Any]]

    def __call__(self, function: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Call `function`, and call it again in the backward pass instead of keeping what it computed."""
        if not torch.is_grad_enabled():
            return function(hidden, *args, **kwargs)
        waits: list[Tensor] = []

        def run(start: Tensor) -> Any:
            with self.precision():
                return function(start + waits[0] if waits else start, *args, **kwargs)

        # As an argument it is saved, and so can be offloaded. But for an XLA one, checkpoint() looks for `torch.xla`.
        call = (partial(run, hidden),) if hidden.device.type == "xla" else (run, hidden)
        output = checkpoint(*call, use_reentrant=False, preserve_rng_state=False)
        result = output if isinstance(output, Tensor) else output[0]
        if result.requires_grad:
            result.register_hook(lambda gradient: waits.append(zero_after(gradient)))
        return output

    def one_at_a_time(self, function: Callable[..., Tensor], chunks: Iterable[tuple[Tensor, ...]]) -> list[Tensor]:
        results: list[Tensor] = []
        for hidden, *rest in chunks:
            results.append(self(function, OrderedAfter.apply(hidden, results[-1]) if results else hidden, *rest))
        return results

    def layers_of(self, model: torch.nn.Module) -> AbstractContextManager[None]:
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        return forwards_wrapped(layers, self.layer)

    def layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args:
            return self(forward, *args, **kwargs)
        hidden = kwargs.pop("hidden_states")
        return self(lambda start: forward(hidden_states=start, **kwargs), hidden)
