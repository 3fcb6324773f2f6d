"""grpo-train: train a model on a file of prompts with a reward function."""

import argparse
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from grpo_runtime.terminal import hide_xla_default

from .build_trainer import build_trainer, neuron_options
from .dry_run import TARGETS, dry_run, graph_report
from .inputs.options import read_config, read_flags
from .inputs.reward_funcs import BUILTIN_REWARDS
from .inputs.run_options import RunOptions, split_options
from .output import complain, format_warning, train_and_save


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
    rewards = f"one or several; or model:NAME for a reward model; or {', '.join(BUILTIN_REWARDS)}"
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


def normalize_flags(argv: Sequence[str]) -> list[str]:
    """Let the command's flags be written as a config's may be: with hyphens, and `--chat false`."""
    words = [re.sub(r"^--(?!no-)([\w-]+)", lambda flag: f"--{flag[1].replace('-', '_')}", word) for word in argv]
    for index in reversed(range(1, len(words))):
        if words[index - 1] == "--chat" and words[index].lower() in ("true", "false"):
            words[index - 1 : index + 1] = ["--chat" if words[index].lower() == "true" else "--no-chat"]
    return words


def read_options(argv: Sequence[str]) -> tuple[RunOptions, dict[str, Any]]:
    arguments, config_flags = parser().parse_known_args(normalize_flags(argv))
    flags = vars(arguments)
    from_file = read_config(flags.pop("config")) if "config" in flags else {}
    return split_options(from_file | read_flags(config_flags) | flags)


def print_dry_run(run: RunOptions, options: dict[str, Any]) -> int:
    arguments = run.model, run.lora_config(), neuron_options(options), run.devices
    text, is_fit = graph_report(*arguments, run.target) if run.target else (dry_run(*arguments), True)
    print(text)
    return 0 if is_fit else 1


def main(argv: Sequence[str] | None = None) -> int:
    warnings.formatwarning = format_warning
    hide_xla_default()
    try:
        run, options = read_options(sys.argv[1:] if argv is None else argv)
        if run.dry_run:
            return print_dry_run(run, options)
        trainer = build_trainer(run, options)
    except KeyboardInterrupt:
        return 130
    except Exception as error:  # The libraries raise every kind for a bad option.
        kind = "" if isinstance(error, ValueError | OSError | ImportError) else f"{type(error).__name__}: "
        complain(f"{kind}{error}")
        return 2
    return train_and_save(trainer, is_reference=run.impl == "reference")


if __name__ == "__main__":
    sys.exit(main())
