"""The options of a run, under the names and with the meanings of `trl.GRPOConfig`, and the checks on them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from os import PathLike
from typing import Any


@dataclass
class GRPOConfig:
    output_dir: str = "trainer_output"
    seed: int = 42
    bf16: bool = False
    use_cpu: bool = False

    # Batches. Their sizes count completions, not prompts.
    num_generations: int = 8
    per_device_train_batch_size: int = 8
    gradient_accumulation_steps: int = 1
    steps_per_generation: int | None = None
    num_iterations: int = 1
    num_train_epochs: float = 3.0
    max_steps: int = -1
    shuffle_dataset: bool = True

    # Sampling
    max_completion_length: int = 512
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    # Objective
    loss_type: str = "dapo"
    epsilon: float = 0.2
    epsilon_high: float | None = None
    beta: float = 0.0
    use_bias_correction_kl: bool = True
    scale_rewards: str = "group"
    reward_weights: list[float] | None = None
    mask_truncated_completions: bool = False

    # Optimizer
    optim: str = "adamw_torch"
    learning_rate: float = 1e-6
    lr_scheduler_type: str = "linear"
    lr_scheduler_kwargs: dict[str, Any] | None = None
    warmup_steps: float = 0
    weight_decay: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    adam_epsilon: float = 1e-8
    max_grad_norm: float = 1.0

    def __post_init__(self) -> None:
        if isinstance(self.scale_rewards, bool):
            self.scale_rewards = "group" if self.scale_rewards else "none"
        check_values(self)
        check_groups(self.completions_per_rollout, self.num_generations)

    @property
    def micro_batches_per_rollout(self) -> int:
        return self.steps_per_generation or self.gradient_accumulation_steps

    @property
    def completions_per_rollout(self) -> int:
        return self.per_device_train_batch_size * self.micro_batches_per_rollout


Rule = tuple[Callable[[Any], bool], str]


def whole(minimum: int) -> Rule:
    return (
        lambda value: isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= minimum,
        f"a whole number of at least {minimum}",
    )


def number(accepts: Callable[[Any], bool], description: str) -> Rule:
    return (
        lambda value: isinstance(value, Real) and not isinstance(value, bool) and accepts(float(value)),
        f"a number {description}",
    )


def one_of(*choices: str) -> Rule:
    return (lambda value: value in choices, "one of " + ", ".join(map(repr, choices)))


def optional(rule: Rule) -> Rule:
    return (lambda value: value is None or rule[0](value), f"{rule[1]}, or None")


def list_of(rule: Rule) -> Rule:
    return (
        lambda value: isinstance(value, list | tuple) and len(value) > 0 and all(map(rule[0], value)),
        f"a list in which each entry is {rule[1]}",
    )


POSITIVE = number(lambda value: 0 < value < math.inf, "above 0")
NOT_NEGATIVE = number(lambda value: 0 <= value < math.inf, "of at least 0")
BELOW_ONE = number(lambda value: 0 <= value < 1, "from 0 up to, but not including, 1")
FLAG: Rule = (lambda value: isinstance(value, bool), "True or False")
SCHEDULES = (
    *("linear", "cosine", "cosine_with_restarts", "polynomial", "constant", "constant_with_warmup"),
    *("inverse_sqrt", "cosine_with_min_lr", "cosine_warmup_with_min_lr", "warmup_stable_decay"),
)

RULES: dict[str, Rule] = {
    "output_dir": (lambda value: isinstance(value, str | PathLike), "the path of a folder"),
    "seed": whole(0),
    "bf16": optional(FLAG),
    "use_cpu": FLAG,
    "num_generations": whole(2),
    "per_device_train_batch_size": whole(1),
    "gradient_accumulation_steps": whole(1),
    "steps_per_generation": optional(whole(1)),
    "num_iterations": whole(1),
    "num_train_epochs": POSITIVE,
    "max_steps": (lambda value: value == -1 or whole(1)[0](value), "at least 1, or -1 to go by num_train_epochs"),
    "shuffle_dataset": optional(FLAG),
    "max_completion_length": whole(1),
    "temperature": POSITIVE,
    "top_k": optional(whole(0)),
    "top_p": number(lambda value: 0 < value <= 1, "above 0 and at most 1"),
    "min_p": optional(number(lambda value: 0 <= value <= 1, "from 0 to 1")),
    "loss_type": one_of("grpo", "dapo", "dr_grpo"),
    "epsilon": NOT_NEGATIVE,
    "epsilon_high": optional(NOT_NEGATIVE),
    "beta": NOT_NEGATIVE,
    "use_bias_correction_kl": FLAG,
    "scale_rewards": one_of("group", "batch", "none"),
    "reward_weights": optional(list_of(number(math.isfinite, "that is finite"))),
    "mask_truncated_completions": FLAG,
    "optim": one_of("adamw_torch", "adamw_torch_fused", "adamw_torch_xla", "sgd"),
    "learning_rate": NOT_NEGATIVE,
    "lr_scheduler_type": one_of(*SCHEDULES),
    "warmup_steps": NOT_NEGATIVE,
    "weight_decay": NOT_NEGATIVE,
    "adam_beta1": BELOW_ONE,
    "adam_beta2": BELOW_ONE,
    "adam_epsilon": POSITIVE,
    "max_grad_norm": optional(NOT_NEGATIVE),
}


def check_values(config: Any, rules: dict[str, Rule] = RULES) -> None:
    """Raise one error that lists every option of `config` that breaks its rule."""
    problems = [
        f"{name}={getattr(config, name)!r} is not supported: set it to {expected}."
        for name, (accepts, expected) in rules.items()
        if not accepts(getattr(config, name))
    ]
    if problems:
        raise ValueError("\n".join(problems))


def check_groups(completions_per_rollout: int, num_generations: int) -> None:
    if completions_per_rollout % num_generations:
        raise ValueError(
            f"A rollout of {completions_per_rollout} completions does not divide into groups of "
            f"num_generations={num_generations}. Make per_device_train_batch_size x gradient_accumulation_steps "
            f"(x steps_per_generation instead, if you set that) a multiple of {num_generations}."
        )


def check_dataset(dataset: Any, prompts_per_rollout: int, name: str = "train_dataset") -> None:
    """Check every row now, so that a bad one does not end the run hours in."""
    if isinstance(dataset, dict):
        raise ValueError(f"{name} is a dict with the keys {list(dataset)}. Pass one split, or a list of rows.")
    if dataset is None or isinstance(dataset, str) or not hasattr(dataset, "__len__"):
        raise ValueError(
            f"{name} must be a datasets.Dataset or a list of rows, not {type(dataset).__name__}. "
            "Streaming datasets are not supported."
        )
    if len(dataset) == 0:
        raise ValueError(f"{name} is empty. Give it rows with a 'prompt' column, and check any filter applied to it.")
    if len(dataset) < prompts_per_rollout:
        raise ValueError(
            f"{name} has {len(dataset)} rows, but one rollout takes {prompts_per_rollout} prompts. "
            "Add rows, or lower per_device_train_batch_size or gradient_accumulation_steps."
        )
    for index, row in enumerate(dataset):
        if not isinstance(row, dict) or "prompt" not in row:
            found = f"its columns are {list(row)}" if isinstance(row, dict) else f"it is a {type(row).__name__}"
            raise ValueError(f"Row {index} of {name} has no 'prompt' column ({found}). Put the prompts in 'prompt'.")
        for column in ("image", "images"):
            if row.get(column) is not None:
                raise ValueError(
                    f"Row {index} of {name} has an {column!r} column, but only text is supported. Drop it."
                )
        if not is_prompt(row["prompt"]):
            raise ValueError(
                f"Row {index} of {name} has the prompt {row['prompt']!r:.200}. A prompt is a non-empty string, "
                "or a list of messages with a 'role' and a text 'content'."
            )


def is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(
            isinstance(message, dict) and "role" in message and isinstance(message.get("content"), str)
            for message in value
        )
    return isinstance(value, str) and bool(value)
