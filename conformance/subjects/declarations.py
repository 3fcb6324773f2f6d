"""Reading and validating a subject's `conformance` dict."""

from collections.abc import Callable
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import Field

from grpo_runtime.options import CONVENTION_RULES, RULES
from grpo_runtime.validation import accepts, expected

from ..api.declaration import FEATURES, FUNCTIONS, Declaration
from ..api.results import CannotRun
from ..oracle import load as oracle

# Scenarios rest on these to reach their cases and to keep their bounds narrow.
RESERVED_OPTIONS = (
    *("num_generations", "per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation"),
    *("num_iterations", "max_steps", "max_completion_length", "shuffle_dataset", "optim", "learning_rate", "bf16"),
    *("max_grad_norm", "reward_weights", "top_k", "top_p", "min_p", "output_dir"),
    *("max_prompt_length", "protected_tokens", "fsdp", "tensor_parallel_size", "zero1", "use_vllm"),
)
Function = Annotated[Callable[..., Any], Field(description="a function")]
Feature: Any = Literal[*FEATURES]
ENTRY_RULES: dict[str, Any] = {
    **CONVENTION_RULES,
    "micro_batches": Literal["in order", "observed"],
    "logged_loss": Literal["objective", "other"],
    "precision": Literal["any", "bf16"],
    "options": dict[str, Any],
    **dict.fromkeys(FUNCTIONS, Function),
    "supports": Annotated[
        list[Feature] | set[Feature], Field(description=f"a list of some of {', '.join(map(repr, FEATURES))}")
    ],
}


def declaration_of(subject: object) -> Declaration:
    entries = getattr(subject, "conformance", {})
    check_entries(entries)
    check_options(options := entries.get("options", {}))
    loss_type = options.get("loss_type", "grpo")
    is_custom = not isinstance(loss_type, str) or loss_type not in oracle.module("losses").LOSS_TYPES
    if is_custom and not (isinstance(loss_type, str) and "objective" in entries):
        raise CannotRun(
            f"`conformance` has the loss_type {loss_type!r}, which the reference lacks. Give its `objective` too."
        )
    return Declaration(has_custom_loss_type=is_custom).but(**entries)


def check_entries(entries: object) -> None:
    if not isinstance(entries, dict):
        raise CannotRun(f"`conformance` must be a dict, not {type(entries).__name__}.")
    for name, value in entries.items():
        if name not in ENTRY_RULES:
            near = get_close_matches(str(name), ENTRY_RULES, 1)
            hint = f"Did you mean {near[0]}?" if near else f"Its entries are {', '.join(ENTRY_RULES)}."
            raise CannotRun(f"`conformance` has the unknown entry {name!r}. {hint}")
        if not accepts(ENTRY_RULES[name], value):
            raise CannotRun(f"`conformance` has {name}={value!r}. Set it to {expected(ENTRY_RULES[name])}.")


def check_options(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in RESERVED_OPTIONS:
            raise CannotRun(f"`conformance` has the option {name}, which each scenario must set for itself. Remove it.")
        if name in RULES and name != "loss_type" and not accepts(RULES[name], value):
            raise CannotRun(f"`conformance` has the option {name}={value!r}. Set it to {expected(RULES[name])}.")
