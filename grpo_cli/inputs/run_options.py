"""The options of grpo-train itself, beside those of the trainer's config."""

import re
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from grpo_runtime.validation import PositiveCount, check_values, rules_of

from ..dry_run import TARGETS
from ..errors import BadInput
from .coercion import coerce

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
ALL_LINEAR = "all-linear"
# These may be in quotes. The others are names, and a name that YAML has read as a number has lost its spelling.
COERCED = {"lora_r": int, "lora_alpha": int, "devices": int, "chat": bool, "dry_run": bool}


@dataclass(frozen=True)
class RunOptions:
    model: str = ""
    data: str = ""
    data_config: str | None = None
    split: str = "train"
    eval_data: str | None = None
    eval_split: str | None = None
    prompt_column: str = "prompt"
    chat: bool = False
    reward: str | list[str] = ""
    impl: Literal["neuron", "reference"] = "neuron"
    lora_r: PositiveCount | None = None
    lora_alpha: PositiveCount | None = None
    lora_target_modules: str | list[str] = ALL_LINEAR
    dry_run: bool = False
    devices: PositiveCount | None = None
    target: str | None = None

    def __post_init__(self) -> None:
        needed = ("model",) if self.dry_run else ("model", "data", "reward")
        if missing := [f"--{name}" for name in needed if not getattr(self, name)]:
            raise BadInput(f"Give {' and '.join(missing)}, as a flag or in the file of --config.")
        unread = ("data", "reward") if self.dry_run else ()
        check_values(self, {name: rule for name, rule in rules_of(RunOptions).items() if name not in unread})
        if not HUB_NAME.fullmatch(self.model) and not Path(self.model).is_dir():
            raise BadInput(f"There is no folder {self.model}, and that is not the name of a model on the Hub.")
        if self.devices is not None and not self.dry_run:
            raise BadInput(
                "--devices is for --dry_run. To train on several, start grpo-train with torchrun or accelerate."
            )
        if self.target is not None and (not self.dry_run or self.target not in TARGETS):
            raise BadInput(f"--target is for --dry_run, and is {' or '.join(TARGETS)}.")
        if self.dry_run and self.impl != "neuron":
            raise BadInput("--dry_run estimates the memory of --impl neuron only.")
        if not self.lora_r and (self.lora_alpha or self.lora_target_modules != ALL_LINEAR):
            raise BadInput("lora_alpha and lora_target_modules need --lora_r.")

    @property
    def rewards(self) -> list[str]:
        return listed(self.reward)

    def splits(self) -> dict[str, tuple[str, str]]:
        """The source and the split of the "train" rows, and of any "eval" rows."""
        splits = {"train": (self.data, self.split)}
        if self.eval_data or self.eval_split:
            splits["eval"] = self.eval_data or self.data, self.eval_split or "test"
        sources = [source for source, _ in splits.values()]
        for name, is_given, applies_to in (
            ("split", self.split != "train", sources[:1]),
            ("eval_split", self.eval_split, sources[-1:]),
            ("data_config", self.data_config, sources),
        ):
            if is_given and all(Path(source).is_file() for source in applies_to):
                raise BadInput(
                    f"--{name} is for a dataset, and {applies_to[0]} is a file. Give held-out rows by --eval_data FILE."
                )
        return splits

    def lora_config(self) -> Any:
        from peft import LoraConfig

        if not self.lora_r:
            return None
        targets = listed(self.lora_target_modules)
        return LoraConfig(
            task_type="CAUSAL_LM",
            r=self.lora_r,
            lora_alpha=self.lora_alpha or 2 * self.lora_r,
            target_modules=ALL_LINEAR if targets == [ALL_LINEAR] else targets,
        )


RUN_OPTION_NAMES = tuple(field.name for field in fields(RunOptions))


def split_options(options: dict[str, Any]) -> tuple[RunOptions, dict[str, Any]]:
    """The command's own, and the rest, which are for the trainer's config."""
    given = {name: value for name, value in options.items() if name in RUN_OPTION_NAMES}
    given |= {name: coerce(name, given[name], kind) for name, kind in COERCED.items() if name in given}
    run = RunOptions(**given)
    return run, {name: value for name, value in options.items() if name not in RUN_OPTION_NAMES}


def listed(value: str | list[str]) -> list[str]:
    return value if isinstance(value, list) else [value]
