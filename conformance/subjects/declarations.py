"""Reading and validating a subject's `conformance` dict."""

from collections.abc import Callable
from dataclasses import fields
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import Field

from grpo_runtime.options import CONVENTION_RULES, RULES
from grpo_runtime.validation import accepts, expected

from ..api.declaration import FEATURES, FUNCTIONS, Declaration
from ..api.options import REQUIRED, WHEN_ABSENT
from ..api.results import CannotRun
from ..oracle import load as oracle

# Scenarios rest on these to reach their cases and to keep their bounds narrow.
RESERVED_OPTIONS = (
    *("num_generations", "per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation"),
    *("num_iterations", "max_steps", "max_completion_length", "shuffle_dataset", "optim", "learning_rate", "bf16"),
    *("max_grad_norm", "reward_weights", "top_k", "top_p", "min_p", "output_dir"),
    *("max_prompt_length", "protected_tokens", "fsdp", "tensor_parallel_size", "zero1", "use_vllm"),
)
# A trainer may have these at one value all the same.
MAY_BE_FIXED = ("optim", "max_grad_norm", "top_k", "top_p", "min_p", "shuffle_dataset")
# TRL's and ours, where they are not what a trainer does that lacks the option
DEFAULTS = {"loss_type": "dapo", "use_bias_correction_kl": True, "shuffle_dataset": True}
DEFAULTS |= {"lr_scheduler_type": "linear", "max_grad_norm": 1.0}
Function = Annotated[Callable[..., Any], Field(description="a function")]
Feature: Any = Literal[*FEATURES]
ENTRY_RULES: dict[str, Any] = {
    **CONVENTION_RULES,
    "micro_batches": Literal["in order", "observed"],
    "logged_loss": Literal["objective", "other"],
    "decay_by_name": Annotated[bool | list[str], Field(description="True, False or a list of parts of names")],
    "token_mean_over": Literal["rollout", "step"],
    "kl_mean": Literal["loss", "tokens"],
    "entropy_mean": Literal["micro-batch", "loss", "tokens"],
    **dict.fromkeys(("schedule_by_rollout", "reference_without_adapter", "unscored_as_zero", "kl_in_reward"), bool),
    "saves_in_bf16": bool,
    "advantage_clamp": CONVENTION_RULES["kl_clamp"],
    "model_config": dict[str, Any],
    "defaults": dict[str, Any] | None,
    "precision": Literal["any", "tf32", "bf16"],
    "options": dict[str, Any],
    "takes": Annotated[list[str] | set[str] | dict[str, Any], Field(description="a list of the names of options")],
    "fixed": dict[str, Any],
    **dict.fromkeys(FUNCTIONS, Function),
    "supports": Annotated[
        list[Feature] | set[Feature], Field(description=f"a list of some of {', '.join(map(repr, FEATURES))}")
    ],
}


def declaration_of(subject: object) -> Declaration:
    entries = getattr(subject, "conformance", {})
    check_entries(entries)
    check_options(options := entries.get("options", {}))
    check_fixed(fixed := entries.get("fixed", {}), options)
    check_defaults(entries.get("defaults") or {})
    if missing := [name for name in REQUIRED if name not in entries.get("takes", REQUIRED)]:
        raise CannotRun(f"`takes` lacks {', '.join(missing)}, which every scenario sets. Let the adapter set each.")
    loss_type = (options | fixed).get("loss_type", "grpo")
    is_custom = not isinstance(loss_type, str) or loss_type not in oracle.module("losses").LOSS_TYPES
    if is_custom and not (isinstance(loss_type, str) and "objective" in entries):
        raise CannotRun(
            f"`conformance` has the loss_type {loss_type!r}, which the reference lacks. Give its `objective` too."
        )
    when_absent = values_when_absent() | {"bf16": entries.get("precision") == "bf16"}
    return Declaration(has_custom_loss_type=is_custom, when_absent=when_absent).but(**entries)


@cache
def values_when_absent() -> dict[str, Any]:
    """What a trainer is taken to do if it has no such option."""
    configs = oracle.module("extras.config")
    defaults = {each.name: each.default for kind in (configs.RLOOConfig, configs.GRPOConfig) for each in fields(kind)}
    return {name: value for name, value in defaults.items() if name not in CONVENTION_RULES} | WHEN_ABSENT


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
            remedy = "If the trainer has no other value, move it to `fixed`." if name in MAY_BE_FIXED else "Remove it."
            raise CannotRun(f"`conformance` has the option {name}, which each scenario must set for itself. {remedy}")
        check_value(name, value)


def check_fixed(fixed: dict[str, Any], options: dict[str, Any]) -> None:
    known = values_when_absent()
    for name, value in fixed.items():
        if name in CONVENTION_RULES:
            raise CannotRun(f"{name} is a convention. Move it out of `fixed`, into `conformance` itself.")
        if name not in known:
            hint = "".join(f" Did you mean {near}?" for near in get_close_matches(name, known, 1))
            raise CannotRun(f"`fixed` has {name}, which the reference lacks. Use the names of trl.GRPOConfig.{hint}")
        if name in options:
            raise CannotRun(f"`conformance` has {name} in both `options` and `fixed`. Keep one.")
        if name in REQUIRED or (name in RESERVED_OPTIONS and name not in MAY_BE_FIXED and value != known[name]):
            remedy = 'Declare "precision": "bf16".' if name == "bf16" else "Let the adapter set it."
            raise CannotRun(f"`fixed` has {name}={value!r}, which each scenario must set for itself. {remedy}")
        check_value(name, value)


def check_defaults(defaults: dict[str, Any]) -> None:
    check_entries({name: value for name, value in defaults.items() if name not in values_when_absent()})
    for name, value in defaults.items():
        check_value(name, value)


def check_value(name: str, value: Any) -> None:
    if name in RULES and name != "loss_type" and not accepts(RULES[name], value):
        raise CannotRun(f"`conformance` has the option {name}={value!r}. Set it to {expected(RULES[name])}.")
