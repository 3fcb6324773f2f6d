"""grpo-train: train a model on a file of prompts with a reward function."""

import argparse
import json
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from .data import load_rows
from .dry_run import dry_run
from .errors import BadInput
from .functions import load_function
from .interrupts import interruptible
from .options import read_config, read_flags, typed

DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("model", "data", "reward", "lora_r", "lora_alpha", "devices")),
    **{
        "dry_run": False,
        "impl": "neuron",
        "prompt_column": "prompt",
        "chat": False,
        "lora_target_modules": "all-linear",
    },
}
SHOWN = ("reward", "loss", "kl", "grad_norm", "completions/mean_length")
SELF_EXPLAINING = {"RewardError", "FloatingPointError", "RankError", "EngineError"}
SIGNS_OF_A_MODEL = ("config.json", "adapter_config.json", "checkpoint-*")


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="grpo-train",
        description="Train with GRPO, and save the model or its adapter in --output_dir.",
        epilog="Any field of the trainer's config is a flag too, as in --learning_rate 1e-5 or --backend xla.",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
    )
    parser.add_argument("--config", metavar="RUN.yaml", type=Path, help="any of these options; flags override it")
    parser.add_argument("--model", metavar="NAME_OR_FOLDER")
    parser.add_argument("--data", metavar="FILE_OR_HUB_NAME", help="a .jsonl, .json or .parquet file, or a dataset")
    parser.add_argument("--reward", metavar="FILE.py:FUNCTION", action="extend", nargs="+", help="one or several")
    parser.add_argument("--impl", choices=["neuron", "reference"], help="default: neuron")
    parser.add_argument("--prompt_column", metavar="NAME", help="default: prompt")
    parser.add_argument("--chat", action=argparse.BooleanOptionalAction, help="send each prompt as a user's message")
    parser.add_argument("--lora_r", metavar="N", type=int, help="train a LoRA adapter of this rank")
    parser.add_argument("--lora_alpha", metavar="N", type=int, help="default: twice the rank")
    parser.add_argument("--lora_target_modules", metavar="NAME", nargs="+", help="default: all-linear")
    parser.add_argument("--dry_run", action="store_true", help="estimate each device's memory, and load no weights")
    parser.add_argument("--devices", metavar="N", type=int, help="for --dry_run: the processes that you will start")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments, flags = parser().parse_known_args(argv)
    try:
        given = vars(arguments)
        options = (read_config(given.pop("config")) if "config" in given else {}) | read_flags(flags) | given
        run = {name: options.pop(name, default) for name, default in DEFAULTS.items()}
        check_run(run)
        if run["dry_run"]:
            from neuron_impl import NeuronGRPOConfig

            options = typed(options, NeuronGRPOConfig, DEFAULTS, "--impl neuron")
            print(dry_run(run["model"], lora_config(run), options, run["devices"]))
            return 0
        trainer, train = build(run, options)
    except Exception as error:  # The libraries raise every kind for a bad option.
        kind = "" if isinstance(error, ValueError | OSError | ImportError) else f"{type(error).__name__}: "
        print(f"grpo-train: {kind}{error}", file=sys.stderr)
        return 2
    return train_and_save(trainer, train)


def build(run: dict[str, Any], options: dict[str, Any]) -> tuple[Any, Callable[[], Any]]:
    rows = load_rows(run["data"], run["prompt_column"], run["chat"])
    rewards = [load_function(reference) for reference in listed(run["reward"])]
    if run["impl"] == "reference":
        from reference import GRPOConfig, GRPOTrainer

        config = GRPOConfig(**typed(options, GRPOConfig, DEFAULTS, "--impl reference"))
        check_output_dir(Path(config.output_dir))
        reference = GRPOTrainer(run["model"], rewards, config, rows, peft_config=lora_config(run))
        return reference, lambda: reference.train(progress_printer(reference))

    from transformers import PrinterCallback, TrainerCallback

    from neuron_impl import NeuronGRPOConfig, NeuronGRPOTrainer

    own_defaults: dict[str, Any] = {"logging_steps": 1, "disable_tqdm": True}
    neuron_config = NeuronGRPOConfig(**own_defaults | typed(options, NeuronGRPOConfig, DEFAULTS, "--impl neuron"))
    if neuron_config.eval_strategy != "no" or neuron_config.eval_on_start:
        raise BadInput("Evaluation needs the Python API: pass eval_dataset to NeuronGRPOTrainer.")
    check_output_dir(Path(neuron_config.output_dir), neuron_config.resume_from_checkpoint)
    trainer = NeuronGRPOTrainer(run["model"], rewards, neuron_config, rows, peft_config=lora_config(run))
    if neuron_config.resume_from_checkpoint:  # Now, so that a bad one is bad input and not a failed run
        trainer.load_checkpoint(neuron_config.resume_from_checkpoint)
    layout = "packed" if trainer.facts.packed else "plain"
    devices = f", {trainer.topology}" if trainer.topology.data_size * trainer.topology.tensor_size > 1 else ""
    trainer.accelerator.print(
        f"Back end: {trainer.backend.name} on {trainer.backend.hardware}, {layout}{devices}", flush=True
    )
    if trainer.pop_callback(PrinterCallback):
        show, callback = progress_printer(trainer), TrainerCallback()
        callback.on_log = lambda *_, logs, **__: show(logs)
        trainer.add_callback(callback)
    return trainer, trainer.train


def check_run(run: dict[str, Any]) -> None:
    """A config file can hold what argparse would not let through."""
    needed = ("model",) if run["dry_run"] else ("model", "data", "reward")
    if missing := [f"--{name}" for name in needed if not run[name]]:
        raise BadInput(f"Give {' and '.join(missing)}, as a flag or in the file of --config.")
    for name in (*needed, "prompt_column", "lora_target_modules"):
        values = listed(run[name]) if name in ("reward", "lora_target_modules") else [run[name]]
        if not all(isinstance(value, str) for value in values):
            raise BadInput(f"{name} must be text, not {run[name]!r}.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", run["model"]) and not Path(run["model"]).is_dir():
        raise BadInput(f"There is no folder {run['model']}, and that is not the name of a model on the Hub.")
    if run["impl"] not in ("neuron", "reference"):
        raise BadInput(f"impl must be neuron or reference, not {run['impl']!r}.")
    for name in ("chat", "dry_run"):
        if not isinstance(run[name], bool):
            raise BadInput(f"{name} must be true or false, not {run[name]!r}.")
    if run["devices"] is not None and not run["dry_run"]:
        raise BadInput("--devices is for --dry_run. To train on several, start grpo-train with torchrun or accelerate.")
    if run["dry_run"] and run["impl"] != "neuron":
        raise BadInput("--dry_run estimates the memory of --impl neuron only.")
    for name in ("lora_r", "lora_alpha", "devices"):
        if run[name] is not None and (type(run[name]) is not int or run[name] < 1):
            raise BadInput(f"{name} must be a whole number of at least 1, not {run[name]!r}.")
    if not run["lora_r"] and any(run[name] != DEFAULTS[name] for name in ("lora_alpha", "lora_target_modules")):
        raise BadInput("lora_alpha and lora_target_modules need --lora_r.")


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def lora_config(run: dict[str, Any]) -> Any:
    from peft import LoraConfig

    if not run["lora_r"]:
        return None
    targets = listed(run["lora_target_modules"])
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=run["lora_r"],
        lora_alpha=run["lora_alpha"] or 2 * run["lora_r"],
        target_modules="all-linear" if targets == ["all-linear"] else targets,
    )


def check_output_dir(folder: Path, checkpoint: str | bool | None = None) -> None:
    goes_on_here = checkpoint is True or (checkpoint and Path(checkpoint).resolve().parent == folder.resolve())
    if not goes_on_here and any(next(folder.glob(sign), None) for sign in SIGNS_OF_A_MODEL):
        raise BadInput(f"{folder} already holds a model, which would be overwritten. Give another --output_dir.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadInput(f"Nothing can be saved in {folder} ({error.strerror}). Give another --output_dir.") from error


def progress_printer(trainer: Any) -> Callable[[dict[str, float]], None]:
    started = time.perf_counter()

    def show(logs: dict[str, float]) -> None:
        values = [f"{name.rpartition('/')[2]} {logs[name]:.4g}" for name in SHOWN if name in logs]
        if values and trainer.ranks.is_first:
            step = f"step {trainer.state.global_step}/{trainer.state.max_steps}"
            print(step, *values, f"{time.perf_counter() - started:.0f}s", sep="  ", flush=True)

    return show


def train_and_save(trainer: Any, train: Callable[[], Any]) -> int:
    """After an error, Ctrl-C or a scheduler's SIGTERM too, the steps that were taken are saved."""
    status = 0
    try:
        with interruptible(trainer):
            train()
    except KeyboardInterrupt:
        print("grpo-train: interrupted.", file=sys.stderr)
        status = 130
    except Exception as error:
        if error.__cause__ or not {cls.__name__ for cls in type(error).__mro__} & SELF_EXPLAINING:
            traceback.print_exception(error.__cause__ or error)
        print(f"grpo-train: {error}", file=sys.stderr)
        status = 1
    if trainer.state.global_step:
        try:
            save(trainer, after_error=status == 1)
        except RuntimeError as error:
            print(f"grpo-train: the weights were not saved. {error}", file=sys.stderr)
            status = status or 1
    return status


def save(trainer: Any, after_error: bool) -> None:
    together = getattr(trainer.ranks, "together", None)
    if after_error and not together and not trainer.ranks.alone:
        raise RuntimeError("The reference cannot tell whether its other ranks are still there.")
    with (
        together("save_model") if together else nullcontext()
    ):  # The launcher would stop rank 0 once another had ended.
        trainer.save_model()
        if trainer.ranks.is_first:
            folder = Path(trainer.args.output_dir)
            (folder / "log.jsonl").write_text("".join(json.dumps(entry) + "\n" for entry in trainer.state.log_history))
            print(f"Saved the weights after step {trainer.state.global_step}, and the log, in {folder}")


if __name__ == "__main__":
    sys.exit(main())
