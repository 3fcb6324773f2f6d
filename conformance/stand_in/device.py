"""The stand-in's `torch.neuron` and `torch_neuronx`, with the parts of TorchNeuron's that a trainer calls."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch.fx import GraphModule

from ..private.python_backend import device_module_hooks, register_compiler, register_device
from .counts import COUNTS

MEMORY_BYTES = 24 << 30  # Of a logical core of Trn2


class Stream:
    """It serves as an event too. Each operation has finished when it returns, so there is nothing to wait for."""

    stream_id = device_index = device_type = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def record_event(self, *_: Any) -> "Stream":
        return self

    def wait(self, *_: Any) -> None:
        pass

    wait_stream = wait_event = record = synchronize = wait


def set_device(device: Any) -> None:
    if index := device if isinstance(device, int) else torch.device(device).index:
        raise ValueError(f"Invalid device id: {index}. As under TorchNeuron, a process sees one device.")


def compiled(graph: GraphModule, example_inputs: Any) -> Callable[..., Any]:
    COUNTS.graphs.append(graph.code)
    return graph.forward


def register() -> None:
    module, package = (module_from_spec(ModuleSpec(name, None)) for name in ("torch.neuron", "torch_neuronx"))
    vars(module).update(
        device_module_hooks(),
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda: True,
        get_amp_supported_dtype=lambda: [torch.float32, torch.float16, torch.bfloat16],
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=set_device,
        device=nullcontext,
        get_device_properties=lambda device=None: SimpleNamespace(name="a stand-in", total_memory=MEMORY_BYTES),
        memory_allocated=lambda device=None: 0,
        empty_cache=lambda: None,
        synchronize=lambda device=None: None,
        # It draws from the CPU's generator.
        manual_seed=lambda seed: None,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        Stream=Stream,
        Event=Stream,
        stream=nullcontext,
        current_stream=Stream,
    )
    vars(package).update(get_fallback_ops=lambda: list(COUNTS.fallbacks))
    sys.modules[package.__name__] = package
    register_device("neuron", module)
    # These ask C++ for what a device that is written in Python cannot give it.
    idle = dict.fromkeys(("synchronize", "empty_cache", "reset_peak_memory_stats"), lambda *_: None)
    unused = dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), lambda *_: 0)
    vars(torch.accelerator).update(idle | unused)
    register_compiler("neuron", compiled)
