"""The accelerator of this process, whichever PyTorch has: a GPU, or TorchNeuron's `neuron`."""

import atexit
import os
from collections.abc import Sequence
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

DEVICE_FOLDER = Path("/dev")
NEURON = "neuron"
COMPILE_ONLY = "TORCH_NEURONX_COMPILE_ONLY"


def device_type(use_cpu: bool) -> str:
    """This opens no device."""
    accelerator = None if use_cpu or not torch.accelerator.is_available() else torch.accelerator.current_accelerator()
    return accelerator.type if accelerator else "cpu"


def open_device(use_cpu: bool) -> torch.device:
    """With several processes, join their group first."""
    if (kind := device_type(use_cpu)) == "cpu":
        if not use_cpu:
            check_no_idle_accelerator()
        return torch.device(kind)
    if "LOCAL_RANK" in os.environ and kind != NEURON:  # Its process group shows each rank one core.
        torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]) % torch.accelerator.device_count())
    return torch.device(kind, torch.accelerator.current_device_index())


def has_neuron_device() -> bool:
    return any(DEVICE_FOLDER.glob("neuron[0-9]*"))


def has_visible_gpu() -> bool:
    return any(DEVICE_FOLDER.glob("nvidia[0-9]*")) and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def check_no_idle_accelerator() -> None:
    """For a run that is about to fall back to the CPU."""
    if compiles_only():
        raise ValueError(
            f"{COMPILE_ONLY} is set, but PyTorch has no device `neuron` to compile for. Install TorchNeuron, and on a "
            "host without Trainium set NEURON_RT_FAKE_INSTANCE_TYPE."
        )
    if has_neuron_device():
        raise ValueError(
            "This machine has a Neuron device, but PyTorch has no device `neuron`, so training would run on the CPU. "
            "Install torch-neuronx 2.13 or later from AWS's index, or set use_cpu=True."
        )
    if has_visible_gpu():
        cause = "is built without CUDA" if torch.version.cuda is None else "cannot open it"
        raise ValueError(
            f"This machine has a GPU, but torch {torch.__version__} {cause}, so training would run on the CPU. "
            "Install a torch that suits the driver that nvidia-smi shows, or set use_cpu=True."
        )


def join_processes(kind: str, timeout: timedelta | None = None) -> None:
    """Left to choose, torch omits gloo on any host that has an accelerator, even for a run on the CPU."""
    if not dist.is_initialized():
        backend = "gloo" if kind == "cpu" else f"cpu:gloo,{kind}:{dist.Backend.default_device_backend_map[kind]}"
        dist.init_process_group(backend, timeout=timeout)
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)


def opened_accelerator() -> str | None:
    """The type of one that this process has used. Asking for its random state would otherwise open it."""
    kind = device_type(use_cpu=False)
    return kind if kind != "cpu" and getattr(torch.get_device_module(kind), "is_initialized", bool)() else None


@cache
def has_bf16(device: torch.device) -> bool:
    """A GPU before Ampere only emulates it."""
    return device.type != "cuda" or bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)


def free_bytes(device: torch.device) -> int | None:
    """With what PyTorch's allocator holds unused. None if the device does not tell, as the CPU does not."""
    module = torch.get_device_module(device)
    if hasattr(module, "mem_get_info"):
        return module.mem_get_info(device)[0] + module.memory_reserved(device) - module.memory_allocated(device)
    if hasattr(module, "get_device_properties") and (total := module.get_device_properties(device).total_memory):
        return total - module.memory_allocated(device)
    return None


def reads_on_the_host(operator: Any, args: Sequence[Any]) -> bool:
    """Whether an ATen operator must wait for a value from the device, for its result or for the shape of that."""
    if operator is torch.ops.aten.index.Tensor:  # Its tag is for masks.
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(operator.tags)


def compiles_only() -> bool:
    """TorchNeuron's mode, in which no graph runs."""
    return os.environ.get(COMPILE_ONLY, "0") not in ("", "0")


def device_name(device: torch.device) -> str:
    module = torch.get_device_module(device)
    name = module.get_device_properties(device).name if hasattr(module, "get_device_properties") else ""
    return f"{device} ({name})" if name else "the CPU" if device.type == "cpu" else str(device)
