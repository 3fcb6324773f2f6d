"""The parts of TRL's trainer that scripts use around `train()`."""

import json
from pathlib import Path
from typing import Any

import torch

from ..parallel.process_group import Ranks


class OptionAlias:
    """TRL copies some options onto its trainer, and callbacks change them there."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: type) -> Any:
        return self if trainer is None else getattr(trainer.args, self.name)

    def __set__(self, trainer: Any, value: Any) -> None:
        setattr(trainer.args, self.name, value)


class AcceleratorStandIn:
    """What scripts ask of `trainer.accelerator`. accelerate itself is never started."""

    def __init__(self, device: torch.device, ranks: Ranks, local_process_index: int) -> None:
        self.device, self.num_processes, self.process_index = device, ranks.world_size, ranks.rank
        self.is_main_process, self.is_local_main_process = ranks.is_rank_zero, local_process_index == 0
        self.wait_for_everyone = ranks.barrier

    def print(self, *args: Any, **options: Any) -> None:
        if self.is_local_main_process:
            print(*args, **options)

    def unwrap_model(self, model: Any) -> Any:
        return model


def print_metrics(split: str, metrics: dict[str, float]) -> None:
    print(f"{split} metrics:", *(f"  {name} = {value}" for name, value in sorted(metrics.items())), sep="\n")


def write_metrics(output_dir: str, split: str, metrics: dict[str, float], combined: bool) -> None:
    output_file(output_dir, f"{split}_results.json").write_text(json.dumps(metrics, indent=2))
    if combined:
        path = output_file(output_dir, "all_results.json")
        path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | metrics, indent=2))


def output_file(output_dir: str, name: str) -> Path:
    Path(output_dir).mkdir(parents=True, exist_ok=True)
    return Path(output_dir, name)
