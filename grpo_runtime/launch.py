"""What the launcher has asked for, and what cannot be trained across devices."""

import os
from typing import Any

import torch.distributed as dist
from torch.distributed.tensor import DTensor

from .options import Options
from .torch_private import is_fsdp1_flat_parameter


def process_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def gather_objects(value: Any, group: dist.ProcessGroup | None = None) -> list[Any]:
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value, group)
    return values


def launched_with(flag: str) -> bool:
    return os.environ.get(flag, "").lower() in ("true", "1")


def wants_fsdp(config: Options) -> bool:
    return launched_with("ACCELERATE_USE_FSDP") if config.fsdp is None else bool(config.fsdp)


def launched_in_bf16() -> bool:
    precision = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    if precision not in ("no", "bf16"):
        raise ValueError(
            f"--mixed_precision {precision} is not supported. Use bf16, or the static-shape trainer's fp16=True."
        )
    return precision == "bf16"


def data_parallel_size(devices: int, tensor_parallel_size: int) -> int:
    for flag, engine in {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM"}.items():
        if launched_with(f"ACCELERATE_USE_{flag}"):
            raise ValueError(f"{engine} is not supported. Launch with --use_fsdp in place of --use_{flag.lower()}.")
    if launched_with("ACCELERATE_USE_PARALLELISM_CONFIG"):
        raise ValueError("--use_parallelism_config is not supported. Drop it, and set tensor_parallel_size instead.")
    if launched_with("ACCELERATE_USE_FSDP") and launched_with("FSDP_OFFLOAD_PARAMS"):
        raise ValueError("--fsdp_offload_params is not supported: shards stay on their devices. Set it to false.")
    if devices % tensor_parallel_size:
        raise ValueError(
            f"tensor_parallel_size={tensor_parallel_size} does not divide the {devices} device(s) of this run. "
            "Start a multiple of that many, with torchrun or accelerate launch."
        )
    return devices // tensor_parallel_size


def check_heads(model_config: Any, size: int) -> None:
    if not getattr(model_config, "base_model_tp_plan", None):
        raise ValueError(
            f"tensor_parallel_size={size} needs a plan, and transformers has none for {model_config.model_type}."
        )
    names = ("num_attention_heads", "num_key_value_heads", "intermediate_size")
    counts = {name: count for name in names if isinstance(count := getattr(model_config, name, None), int)}
    if uneven := [f"{name}={count}" for name, count in counts.items() if count % size]:
        fitting = [each for each in range(1, min(counts.values()) + 1) if not any(n % each for n in counts.values())]
        raise ValueError(
            f"tensor_parallel_size={size} does not divide the model's {' or '.join(uneven)}. "
            f"Set it to one of {fitting}, and let FSDP use the other devices."
        )


def check_not_distributed(model: Any) -> None:
    """The trainer shards the model itself, after the adapter is added."""
    if any(isinstance(weight, DTensor) or is_fsdp1_flat_parameter(weight) for weight in model.parameters()) or any(
        type(module).__name__.endswith("FullyShardedDataParallel") for module in model.modules()
    ):
        raise ValueError(
            'The model is already split across devices. Remove tp_plan="auto" (or distributed_config) from the line '
            "that calls from_pretrained, and any call that wraps it in FSDP. The trainer shards it: launch with "
            "--use_fsdp, and set tensor_parallel_size in the config for tensor parallelism."
        )
    devices = sorted({str(device) for device in getattr(model, "hf_device_map", {}).values()})
    if len(devices) > 1 or devices == ["disk"]:
        raise ValueError(
            f"device_map has spread the model over {', '.join(devices)}. Remove it from the line that calls "
            "from_pretrained: the trainer places the model itself. To use several devices, launch with --use_fsdp."
        )
    if any(weight.is_meta for weight in model.parameters()):
        raise ValueError(
            "The model has weights that were never loaded. Launch with --fsdp_cpu_ram_efficient_loading false."
        )
