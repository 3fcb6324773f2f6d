"""The parts of TRL's trainer that scripts use around `train()`, for one process."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch


class Option:
    """TRL copies some options onto its trainer, and callbacks change them there."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, trainer: Any, owner: type) -> Any:
        return self if trainer is None else getattr(trainer.args, self.name)

    def __set__(self, trainer: Any, value: Any) -> None:
        setattr(trainer.args, self.name, value)


@dataclass
class OneProcess:
    """What scripts ask of `trainer.accelerator`. accelerate itself is never started."""

    device: torch.device
    is_main_process = is_local_main_process = True
    num_processes, process_index = 1, 0
    print = staticmethod(print)

    def wait_for_everyone(self) -> None:
        """There is no one else."""

    def unwrap_model(self, model: Any) -> Any:
        return model


class ScriptSupport:
    args: Any
    backend: Any
    run: Any
    save_model: Any

    beta, temperature = Option("beta"), Option("temperature")
    epsilon_low, epsilon_high = Option("epsilon"), Option("epsilon_high")
    top_k, top_p, min_p = Option("top_k"), Option("top_p"), Option("min_p")

    @property
    def accelerator(self) -> OneProcess:
        return OneProcess(self.backend.device)

    def is_world_process_zero(self) -> bool:
        return True

    is_local_process_zero = is_world_process_zero

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        print(f"{split} metrics:", *(f"  {name} = {value}" for name, value in sorted(metrics.items())), sep="\n")

    def save_metrics(self, split: str, metrics: dict[str, float], combined: bool = True) -> None:
        self.output_file(f"{split}_results.json").write_text(json.dumps(metrics, indent=2))
        if combined:
            path = self.output_file("all_results.json")
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | metrics, indent=2))

    def save_state(self) -> None:
        self.run.progress.save_to_json(self.output_file("trainer_state.json"))

    def push_to_hub(self, *_: Any, **__: Any) -> None:
        self.save_model()
        raise NotImplementedError(
            f"push_to_hub is not supported. The model is saved in {self.args.output_dir}: upload that."
        )

    def output_file(self, name: str) -> Path:
        Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
        return Path(self.args.output_dir, name)
