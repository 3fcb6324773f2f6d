"""Fitting a model to the machine: the type that it computes in, the back end that can run it, and its packing."""

import sys
import warnings
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from grpo_runtime.devices import has_bf16
from grpo_runtime.launch import launched_in_bf16

from ..backends import Backend, NotStaticError, eager_in_place_of
from ..model.quantized import dequantized, quantized_layers
from ..model.reduced import one_layer_of_weights
from ..options import NeuronOptions
from ..parallel.process_group import Ranks
from ..training.router_loss import check_formula, router_coefficient
from ..types import ModelFacts
from .build import HostModel
from .device_probe import WrongOnDeviceError, verify_on_device
from .probe import probe

NAMES = {None: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def half_type_of(config: NeuronOptions, backend: Backend) -> torch.dtype | None:
    if config.fp16:
        return torch.float16
    by_default = launched_in_bf16() or (backend.hardware != "CPU" and has_bf16(backend.device))
    return torch.bfloat16 if (by_default if config.bf16 is None else config.bf16) else None


def backend_for(model: Any, backend: Backend, eager: Backend | None, config: NeuronOptions) -> Backend:
    """By what can be told without running the model."""
    cannot = {
        "bitsandbytes' quantized weights": backend.name != "eager" and quantized_layers(model),
        "fp16": backend.name == "xla" and config.fp16,
    }
    if not (what := next(filter(cannot.get, cannot), None)):
        return backend
    if not eager:
        raise ValueError(f"backend={backend.name!r} cannot run {what}. Set backend='eager', or train without.")
    return eager


def fit(
    host: HostModel, half: torch.dtype | None, backend: Backend, ranks: Ranks, config: NeuronOptions
) -> tuple[ModelFacts, Backend]:
    """`auto` turns to eager mode for a model that the fastest back end cannot run."""
    eager = eager_in_place_of(backend) if config.backend == "auto" else None
    backend = backend_for(model := host.model, backend, eager, config)

    def probed() -> tuple[ModelFacts, str]:
        if not config.disable_tqdm:
            print("Checking the model against its own forward pass...", file=sys.stderr)
        with one_layer_of_weights(model) if ranks.topology.splits_weights else nullcontext():
            facts = probe(model, 2 if half else next(iter(host.casts.values())).itemsize)
            if router_coefficient(model, config):
                check_formula(model)
        if not config.verify_model:
            return facts, ""
        verify = partial(verify_on_device, model, facts, checkpointing=bool(config.activation_checkpointing))
        try:
            return verify(backend), ""
        except (NotStaticError, WrongOnDeviceError) as error:
            if not eager:
                raise
            return verify(eager), str(error).partition(" Set backend=")[0]

    with dequantized(model):
        facts, refusal = ranks.on_rank_zero(probed)
    if eager and refusal:
        warnings.warn(f"backend='auto' takes 'eager', and not {backend.name!r}: {refusal}", stacklevel=3)
        backend = eager
    if backend.name != "eager":
        facts = replace(facts, own_cache_bytes=0)
    if not facts.packed:
        uncached = "" if facts.own_cache_bytes else " and sampled without a KV cache"
        warnings.warn(f"This model is trained unpacked{uncached} ({facts.reason}).", stacklevel=3)
    if config.backend == "auto" and ranks.is_rank_zero:
        devices = f", {ranks.topology}" if ranks.topology.data_size * ranks.topology.tensor_size > 1 else ""
        print(
            f"Training with backend={backend.name!r} on {backend.device_name}, in {NAMES[half]}{devices}.",
            file=sys.stderr,
        )
    return facts, backend
