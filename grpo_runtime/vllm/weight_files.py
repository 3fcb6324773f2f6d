"""Weights in the folder that the trainer and the server share."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

Adapter = dict[str, tuple[Tensor, Tensor]]  # For each layer, by its unwrapped name: A and B, whose product it adds


def write_adapter(folder: Path, adapter: Adapter) -> None:
    """At one rank and a scale of 1, so that nothing rests on how the server reads rsLoRA or a rank pattern."""
    rank, tensors = max(len(down_rI) for down_rI, _ in adapter.values()), {}
    for layer, (down_rI, up_Or) in adapter.items():
        missing = rank - len(down_rI)
        tensors[f"base_model.model.{layer}.lora_A.weight"] = torch.nn.functional.pad(down_rI, (0, 0, 0, missing))
        tensors[f"base_model.model.{layer}.lora_B.weight"] = torch.nn.functional.pad(up_Or, (0, missing))
    targets = sorted({layer.rpartition(".")[2] for layer in adapter})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets}
    write_tensors(folder / "adapter_model.safetensors", tensors)
    (folder / "adapter_config.json").write_text(json.dumps(config))


def write_weights(folder: Path, weights: Iterable[tuple[str, Tensor]], model: Any, dtype: torch.dtype | None) -> None:
    """A file for each tensor, so that only one is in memory. In order, as vLLM holds a layer until it is complete."""
    for index, (name, tensor) in enumerate(weights):
        is_cast = dtype and tensor.is_floating_point() and tensor.ndim > 1  # vLLM keeps some vectors in fp32.
        stored = as_in_a_checkpoint(model, {name: tensor.to(dtype) if is_cast else tensor})
        write_tensors(folder / f"model-{index:05}.safetensors", stored)
        del tensor, stored  # Before the next is gathered


def as_in_a_checkpoint(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """transformers 5 renames and fuses some weights as it loads them, and vLLM reads what the Hub holds."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        return tensors
    reverted = revert_weight_conversion(model, tensors)
    return {name: part.clone() if len(reverted) > 1 else part for name, part in reverted.items()}


def write_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path, {"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors lets only the owner read, and the server may not be.


def remove_versions(root: Path, prefix: str, keep: str | None = None) -> None:
    for folder in root.glob(f"{prefix}*"):
        if folder.name != keep:
            shutil.rmtree(folder, ignore_errors=True)
