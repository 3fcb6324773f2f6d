"""The parts of TRL's trainer that scripts use around `train()`."""

import json
from pathlib import Path
from typing import Any

import torch

from ..backends import extracts_graphs_only
from ..parallel.process_group import Ranks


class Option:
    """TRL copies some options onto its trainer, and callbacks change them there."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: type) -> Any:
        return self if trainer is None else getattr(trainer.args, self.name)

    def __set__(self, trainer: Any, value: Any) -> None:
        setattr(trainer.args, self.name, value)


class Processes:
    """What scripts ask of `trainer.accelerator`. accelerate itself is never started."""

    def __init__(self, device: torch.device, ranks: Ranks, local_process_index: int) -> None:
        self.device, self.num_processes, self.process_index = device, ranks.count, ranks.rank
        self.is_main_process, self.is_local_main_process = ranks.is_rank_zero, local_process_index == 0
        self.wait_for_everyone = ranks.wait

    def print(self, *args: Any, **options: Any) -> None:
        if self.is_local_main_process:
            print(*args, **options)

    def unwrap_model(self, model: Any) -> Any:
        return model


class ScriptSupport:
    args: Any
    backend: Any
    ranks: Ranks
    run: Any
    save_model: Any

    beta, temperature = Option("beta"), Option("temperature")
    epsilon_low, epsilon_high = Option("epsilon"), Option("epsilon_high")
    top_k, top_p, min_p = Option("top_k"), Option("top_p"), Option("min_p")

    @property
    def accelerator(self) -> Processes:
        return Processes(self.backend.device, self.ranks, self.args.local_process_index)

    def is_world_process_zero(self) -> bool:
        return self.ranks.is_rank_zero

    def is_local_process_zero(self) -> bool:
        return self.args.local_process_index == 0

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        if self.ranks.is_rank_zero:
            print(f"{split} metrics:", *(f"  {name} = {value}" for name, value in sorted(metrics.items())), sep="\n")

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        if not self.ranks.is_rank_zero or extracts_graphs_only():
            return
        self.output_file(f"{split}_results.json").write_text(json.dumps(metrics, indent=2))
        if combined:
            path = self.output_file("all_results.json")
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | metrics, indent=2))

    def save_state(self) -> None:
        if self.ranks.is_rank_zero and not extracts_graphs_only():
            self.run.progress.save_to_json(self.output_file("trainer_state.json"))

    def push_to_hub(self, *_: Any, **__: Any) -> None:
        self.save_model()
        raise NotImplementedError(
            f"push_to_hub is not supported. The model is saved in {self.args.output_dir}: upload that."
        )

    def output_file(self, name: str) -> Path:
        Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
        return Path(self.args.output_dir, name)
