"""What a subject says about itself, in a dict named `conformance`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Annotated, Any, Literal

from pydantic import Field

from grpo_runtime.options import CONVENTION_RULES, RULES
from grpo_runtime.validation import accepts, expected
from scenarios.kinds import Run

from ..oracle import load as oracle
from .results import CannotRun

EXTRAS = ("env_mask", "resume", "streaming", "sharding", "saving", "vllm", "correction")
FEATURES = ("grpo", "rloo", *EXTRAS)
# Scenarios rest on these to reach their cases and to keep their bounds narrow.
NOT_TO_CHOOSE = (
    *("num_generations", "per_device_train_batch_size", "gradient_accumulation_steps", "steps_per_generation"),
    *("num_iterations", "max_steps", "max_completion_length", "shuffle_dataset", "optim", "learning_rate", "bf16"),
    *("max_grad_norm", "reward_weights", "top_k", "top_p", "min_p", "output_dir"),
    *("max_prompt_length", "protected_tokens", "fsdp", "tensor_parallel_size", "zero1", "use_vllm"),
)


@dataclass(frozen=True)
class Declaration:
    conventions: Mapping[str, Any] = field(default_factory=dict)  # Fields of the reference's `Conventions`
    micro_batches: str = "in order"  # Or "observed": the oracle takes the order of the reported samples.
    logged_loss: str = "objective"  # Or "other", which is not compared
    options: Mapping[str, Any] = field(default_factory=dict)  # For every scenario that does not set them itself
    advantages: Callable[..., Any] | None = None
    objective: Callable[..., Any] | None = None
    supports: Collection[str] = ("grpo",)

    def but(self, **entries: Any) -> "Declaration":
        conventions = {name: entries.pop(name) for name in list(entries) if name in convention_rules()}
        options = {**self.options, **entries.pop("options", {})}
        return replace(self, conventions={**self.conventions, **conventions}, options=options, **entries)

    def for_run(self, run: Run) -> "Declaration":
        """Options and functions are of the subject's main algorithm, and a named loss is used only under its name."""
        if run.algorithm == "rloo" and "grpo" in self.supports:
            return replace(self, options={}, advantages=None, objective=None)
        is_named = self.options.get("loss_type", "grpo") not in oracle.module("losses").LOSS_TYPES
        return replace(self, objective=None) if is_named and "loss_type" in run.pinned else self

    def applied_to(self, run: Run) -> Run:
        return run.preferring(self.for_run(run).options)

    @property
    def is_plain(self) -> bool:
        """Whether the oracle is then the reference as it stands, on which every scenario is known to be sound."""
        return replace(self, supports=(), logged_loss="objective") == Declaration(supports=())

    def described(self) -> dict[str, Any]:
        """The differences from a plain subject, fit for JSON."""
        entries = {name: value for name, value in vars(self).items() if value != getattr(Declaration(), name)}
        entries.pop("supports", None)
        entries |= entries.pop("conventions", {})
        return {name: plain(value) for name, value in entries.items()}


def plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and abs(value) < float("inf")):
        return value
    return f"{getattr(value, '__qualname__', type(value).__name__)}()" if callable(value) else repr(value)


def convention_rules() -> dict[str, Any]:
    return dict(CONVENTION_RULES)


def declaration_of(subject: Any) -> Declaration:
    entries = getattr(subject, "conformance", {})
    check_entries(entries)
    return Declaration().but(**entries)


def merged(built_in: dict[str, Any], trainer_class: Any) -> dict[str, Any]:
    """What the suite knows of a kind of trainer, and over that what the trainer's class says."""
    own = getattr(trainer_class, "conformance", {})
    check_entries(own)
    return built_in | own | {"options": built_in.get("options", {}) | own.get("options", {})}


def check_entries(entries: Any) -> None:
    if not isinstance(entries, dict):
        raise CannotRun(f"`conformance` must be a dict, not {type(entries).__name__}.")
    function = Annotated[Callable[..., Any], Field(description="a function")]
    feature = Literal[*FEATURES]
    rules = convention_rules() | {
        "micro_batches": Literal["in order", "observed"],
        "logged_loss": Literal["objective", "other"],
        "options": dict[str, Any],
        "advantages": function,
        "objective": function,
        "supports": Annotated[
            list[feature] | set[feature], Field(description=f"a list of some of {', '.join(map(repr, FEATURES))}")
        ],
    }
    for name, value in entries.items():
        if name not in rules:
            near = get_close_matches(str(name), rules, 1)
            hint = f"Did you mean {near[0]}?" if near else f"Its entries are {', '.join(rules)}."
            raise CannotRun(f"`conformance` has the unknown entry {name!r}. {hint}")
        if not accepts(rules[name], value):
            raise CannotRun(f"`conformance` has {name}={value!r}. Set it to {expected(rules[name])}.")
    for name, value in entries.get("options", {}).items():
        if name in NOT_TO_CHOOSE:
            raise CannotRun(f"`conformance` has the option {name}, which each scenario must set for itself. Remove it.")
        if name in RULES and name != "loss_type" and not accepts(RULES[name], value):
            raise CannotRun(f"`conformance` has the option {name}={value!r}. Set it to {expected(RULES[name])}.")
    loss_type = entries.get("options", {}).get("loss_type", "grpo")
    if not isinstance(loss_type, str) or (
        loss_type not in oracle.module("losses").LOSS_TYPES and "objective" not in entries
    ):
        raise CannotRun(
            f"`conformance` has the loss_type {loss_type!r}, which the reference lacks. Give its `objective` too."
        )
