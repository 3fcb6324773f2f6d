"""Activation checkpointing that also works on XLA, where `torch.utils.checkpoint` alone raises an error."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


@dataclass
class Recompute:
    precision: Callable[[], AbstractContextManager[Any]]
    barrier: Callable[[Tensor], Tensor]

    def __call__(self, function: Callable[..., Any], hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Call `function`, and call it again in the backward pass instead of keeping what it computed."""
        if not torch.is_grad_enabled():
            return function(hidden, *args, **kwargs)
        first = True

        def run() -> Any:
            nonlocal first
            start, first = hidden if first else self.barrier(hidden), False
            with self.precision():
                return function(start, *args, **kwargs)

        # Given an XLA tensor as an argument, checkpoint() looks for `torch.xla`, which does not exist.
        return checkpoint(run, use_reentrant=False, preserve_rng_state=False)

    @contextmanager
    def layers_of(self, model: torch.nn.Module) -> Iterator[None]:
        layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        patched_before = [vars(layer).get("forward") for layer in layers]
        for layer in layers:
            layer.forward = partial(self.layer, layer.forward)
        try:
            yield
        finally:
            for layer, before in zip(layers, patched_before, strict=True):
                del layer.forward
                if before:
                    layer.forward = before

    def layer(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if args:
            return self(forward, *args, **kwargs)
        hidden = kwargs.pop("hidden_states")
        return self(lambda start: forward(hidden_states=start, **kwargs), hidden)
