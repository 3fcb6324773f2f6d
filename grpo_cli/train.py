"""grpo-train: train a model on a file of prompts with a reward function."""

import argparse
import re
import sys
import tempfile
import warnings
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from .columns import give_rewards_their_columns
from .data import check_lengths, placed_rows
from .dry_run import TARGETS, dry_run, graph_report
from .errors import BadInput
from .functions import USUAL, load_reward
from .options import read_config, read_flags, typed
from .output import train_and_save

DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("model", "data", "reward", "lora_r", "lora_alpha", "devices", "target")),
    **dict.fromkeys(("data_config", "eval_data", "eval_split")),
    **{
        "split": "train",
        "dry_run": False,
        "impl": "neuron",
        "prompt_column": "prompt",
        "chat": False,
        "lora_target_modules": "all-linear",
    },
}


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
    parser.add_argument("--data", metavar="FILE_OR_HUB_NAME", help="JSONL, JSON, CSV, TSV, Parquet, or a dataset")
    parser.add_argument("--data_config", metavar="NAME", help="of a dataset that has several, such as main")
    parser.add_argument("--split", metavar="NAME", help="of a dataset; default: train")
    parser.add_argument("--eval_data", metavar="FILE_OR_HUB_NAME", help="to evaluate on, by default ten times in a run")
    parser.add_argument("--eval_split", metavar="NAME", help="of --eval_data, or else of --data; default: test")
    rewards = f"one or several; or model:NAME for a reward model; or {', '.join(USUAL)}"
    parser.add_argument("--reward", metavar="FILE.py:FUNCTION", action="extend", nargs="+", help=rewards)
    parser.add_argument("--impl", choices=["neuron", "reference"], help="default: neuron")
    parser.add_argument("--prompt_column", metavar="NAME", help="default: prompt")
    parser.add_argument("--chat", action=argparse.BooleanOptionalAction, help="send each prompt as a user's message")
    parser.add_argument("--lora_r", metavar="N", type=int, help="train a LoRA adapter of this rank")
    parser.add_argument("--lora_alpha", metavar="N", type=int, help="default: twice the rank")
    parser.add_argument("--lora_target_modules", metavar="NAME", nargs="+", help="default: all-linear")
    parser.add_argument("--dry_run", action="store_true", help="estimate each device's memory, and load no weights")
    parser.add_argument("--devices", metavar="N", type=int, help="for --dry_run: the processes that you will start")
    parser.add_argument(
        "--target", choices=TARGETS, help="for --dry_run: trace the graphs, and check them for Trainium"
    )
    return parser


def own_spelling(flag: re.Match[str]) -> str:
    return f"--{flag[0][2:].replace('-', '_')}"


def main(argv: Sequence[str] | None = None) -> int:
    words = [re.sub(r"^--(?!no-)[\w-]+", own_spelling, word) for word in (sys.argv[1:] if argv is None else argv)]
    for index in reversed(range(1, len(words))):  # As a config's own flags may be given
        if words[index - 1] == "--chat" and words[index].lower() in ("true", "false"):
            words[index - 1 : index + 1] = ["--chat" if words[index].lower() == "true" else "--no-chat"]
    arguments, flags = parser().parse_known_args(words)
    warnings.formatwarning = lambda message, *_, **__: f"grpo-train: warning: {message}\n"
    try:
        given = vars(arguments)
        options = (read_config(given.pop("config")) if "config" in given else {}) | read_flags(flags) | given
        run = {name: options.pop(name, default) for name, default in DEFAULTS.items()}
        check_run(run)
        if run["dry_run"]:
            from neuron_impl import NeuronGRPOConfig

            options = typed(options, NeuronGRPOConfig, DEFAULTS, "--impl neuron")
            if run["target"]:
                text, is_fit = graph_report(run["model"], lora_config(run), options, run["devices"], run["target"])
            else:
                text, is_fit = dry_run(run["model"], lora_config(run), options, run["devices"]), True
            print(text)
            return 0 if is_fit else 1
        trainer = build(run, options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # The libraries raise every kind for a bad option.
        kind = "" if isinstance(error, ValueError | OSError | ImportError) else f"{type(error).__name__}: "
        print(f"grpo-train: {kind}{error}", file=sys.stderr)
        return 2
    return train_and_save(trainer, is_reference=run["impl"] == "reference")


def build(run: dict[str, Any], options: dict[str, Any]) -> Any:
    """Whatever can be wrong with the input is found before the model is loaded."""
    sources = {"train": (run["data"], run["split"])}
    if run["eval_data"] or run["eval_split"]:
        sources["eval"] = run["eval_data"] or run["data"], run["eval_split"] or "test"
    chosen = {"split": run["split"] != "train" and run["data"], "eval_split": run["eval_split"] and sources["eval"][0]}
    chosen["data_config"] = (
        run["data_config"] and all(Path(each).is_file() for each, _ in sources.values()) and run["data"]
    )
    for name, source in chosen.items():
        if source and Path(source).is_file():
            raise BadInput(
                f"--{name} is for a dataset, and {source} is a file. Give held-out rows by --eval_data FILE."
            )
    placed = {
        kind: placed_rows(source, run["prompt_column"], run["chat"], run["data_config"], split)
        for kind, (source, split) in sources.items()
    }
    config = config_of(run, options, evaluates="eval" in placed)
    rewards = [load_reward(name, config.max_completion_length) for name in listed(run["reward"])]
    rows = {kind: list(each.values()) for kind, each in placed.items()}
    for kind, (source, _) in sources.items():
        give_rewards_their_columns(placed[kind], rewards, source)
        check_lengths(placed[kind], run["model"], config)
    check_output_dir(config)

    if run["impl"] == "reference":
        from reference import GRPOTrainer

        trainer: Any = GRPOTrainer(run["model"], rewards, config, rows["train"], peft_config=lora_config(run))
    else:
        from neuron_impl import NeuronGRPOTrainer

        trainer = NeuronGRPOTrainer(
            run["model"], rewards, config, rows["train"], rows.get("eval"), peft_config=lora_config(run)
        )
        layout = "packed" if trainer.facts.packed else "plain"
        devices = f", {trainer.topology}" if trainer.topology.data_size * trainer.topology.tensor_size > 1 else ""
        trainer.accelerator.print(
            f"Back end: {trainer.backend.name} on {trainer.backend.hardware}, {layout}{devices}", flush=True
        )
    if config.resume_from_checkpoint:  # Now, so that a bad one is bad input and not a failed run
        trainer.load_checkpoint(config.resume_from_checkpoint)
    return trainer


def config_of(run: dict[str, Any], options: dict[str, Any], evaluates: bool) -> Any:
    if run["impl"] == "reference":
        from reference import GRPOConfig

        if evaluates:
            raise BadInput("--eval_data and --eval_split are for --impl neuron. The reference does not evaluate.")
        return GRPOConfig(**typed({"save_logs": True} | options, GRPOConfig, DEFAULTS, "--impl reference"))

    from neuron_impl import NeuronGRPOConfig

    own: dict[str, Any] = {"logging_steps": 1, "save_logs": True}
    own |= {"report_to": "tensorboard"} if find_spec("tensorboard") else {}
    own |= {"eval_strategy": "steps", "eval_steps": 0.1} if evaluates else {}
    config = NeuronGRPOConfig(**own | typed(options, NeuronGRPOConfig, DEFAULTS, "--impl neuron"))
    if not evaluates and (config.eval_strategy != "no" or config.eval_on_start):
        raise BadInput("There is nothing to evaluate on. Give --eval_data, or --eval_split for a dataset.")
    return config


def check_run(run: dict[str, Any]) -> None:
    """A config file can hold what argparse would not let through."""
    needed = ("model",) if run["dry_run"] else ("model", "data", "reward")
    if missing := [f"--{name}" for name in needed if not run[name]]:
        raise BadInput(f"Give {' and '.join(missing)}, as a flag or in the file of --config.")
    given = [name for name in ("data_config", "eval_data", "eval_split") if run[name] is not None]
    for name in (*needed, *given, "split", "prompt_column", "lora_target_modules"):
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
    if run["target"] is not None and (not run["dry_run"] or run["target"] not in TARGETS):
        raise BadInput(f"--target is for --dry_run, and is {' or '.join(TARGETS)}.")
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


def check_output_dir(config: Any) -> None:
    from grpo_runtime.checkpoint.folders import check_unused

    check_unused(folder := Path(config.output_dir), config.resume_from_checkpoint)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise BadInput(f"Nothing can be saved in {folder} ({error.strerror}). Give another --output_dir.") from error


if __name__ == "__main__":
    sys.exit(main())
