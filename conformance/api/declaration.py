"""What a subject says about itself, in a dict named `conformance`."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from scenarios.kinds import Run
from scenarios.runs import BASE

from .job import Unsupported
from .options import REQUIRED, SubjectOptions
from .proposals import NESTED

EXTRAS = ("env_mask", "resume", "streaming", "sharding", "saving", "vllm", "correction")
# Generated cases have these inputs only for a subject that lists them.
INPUTS = (
    *("text", "parsing", "default_attention", "linear_attention", "experts", "router_loss", "peft", "activated_lora"),
    *("loading", "frozen_layers", "reward_kinds", "reward_model", "epochs", "evaluation", "tools", "environments"),
)
FEATURES = ("grpo", "rloo", *EXTRAS, *INPUTS)
FUNCTIONS = ("advantages", "token_advantages", "selection", "objective")


@dataclass(frozen=True)
class Declaration:
    conventions: Mapping[str, Any] = field(default_factory=dict)  # Fields of the reference's `Conventions`
    micro_batches: str = "in order"  # Or "observed": the oracle takes the order of the reported samples.
    logged_loss: str = "objective"  # Or "other", which is not compared
    # Weight decay spares what is named a bias or a norm, or has one of these in its name, and not every vector.
    decay_by_name: bool | Collection[str] = False
    token_mean_over: str = "rollout"  # Or "step": the tokens that a token-level mean divides by
    kl_mean: str = "loss"  # The KL term is averaged as the loss type averages. Or "tokens", whatever the loss type
    entropy_mean: str = "micro-batch"  # Or either of those
    schedule_by_rollout: bool = False  # The learning rate moves once for a rollout, however many steps that makes.
    reference_without_adapter: bool = False  # The reference policy is the base model, and not the first adapter.
    unscored_as_zero: bool = False
    advantage_clamp: float | None = None
    kl_in_reward: bool = (
        False  # Each token's advantage pays for the KL of the tokens from it on, and the loss has none.
    )
    saves_in_bf16: bool = False  # The model that it exports is rounded, whatever it was trained in.
    precision: str = "any"  # Or "tf32" if it multiplies fp32 matrices so, or "bf16" if it cannot train in fp32
    options: Mapping[str, Any] = field(default_factory=dict)  # For every scenario that does not set them itself
    takes: Collection[str] | None = None  # The options that it can set, if not all
    fixed: Mapping[str, Any] = field(default_factory=dict)  # Those that it has at one value
    model_config: Mapping[str, Any] = field(default_factory=dict)  # For every model whose scenario does not set these
    # What it does with no option set: the options' values, and any conventions that differ then
    defaults: Mapping[str, Any] | None = None
    advantages: Callable[..., Any] | None = None
    token_advantages: Callable[..., Any] | None = None
    selection: Callable[..., Any] | None = None
    objective: Callable[..., Any] | None = None
    supports: Collection[str] = ("grpo",)
    has_custom_loss_type: bool = False  # `options` names a loss that the reference lacks, and `objective` is that.
    when_absent: Mapping[str, Any] = field(default_factory=dict, compare=False)  # For options not taken

    def but(self, **entries: Any) -> "Declaration":
        """A copy with these entries. Any that is not a field is a convention."""
        conventions = {name: entries.pop(name) for name in list(entries) if name not in self.__dataclass_fields__}
        entries |= {name: {**getattr(self, name), **entries.get(name, {})} for name in NESTED}
        return replace(self, conventions={**self.conventions, **conventions}, **entries)

    def for_run(self, run: Run) -> "Declaration":
        """Options and functions are of the subject's main algorithm, and a custom loss is used only under its name."""
        if run.algorithm == "rloo" and "grpo" in self.supports:
            return replace(self, options={}).but(**dict.fromkeys(FUNCTIONS))
        return replace(self, objective=None) if self.has_custom_loss_type and "loss_type" in run.pinned else self

    def at_defaults(self, run: Run) -> "Declaration":
        """As if it took no options but those that the run is about."""
        defaults = dict(self.defaults or {})
        options = {name: defaults.pop(name) for name in list(defaults) if name in self.when_absent}
        takes = {name for name in (*REQUIRED, *run.pinned) if self.own_options.can_set(name)}
        fixed = {name: value for name, value in {**self.fixed, **options}.items() if name not in takes}
        return replace(self, takes=takes, fixed=fixed, options={}).but(**defaults)

    @property
    def own_options(self) -> SubjectOptions:
        return SubjectOptions(self.takes, self.fixed, self.when_absent)

    def applied_to(self, run: Run) -> Run:
        """The run as the subject will make it, with the options that it lacks at the values that it acts by."""
        preferred = {name: value for name, value in self.for_run(run).options.items() if name not in run.pinned}
        model = run.model.but(**{**self.model_config, **dict(run.model.options)}) if self.model_config else run.model
        return self.own_options.fitted(replace(run, model=model, options={**run.options, **preferred}))

    def lacking(self, run: Run) -> list[str]:
        """The options that the run is about, and that the subject is known not to take at the run's value."""
        return self.own_options.lacking(run)

    def require_options(self, run: Run) -> None:
        if refusal := self.own_options.refusal(run):
            raise Unsupported(refusal)

    def given(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """What a job holds of a run's options."""
        names = options if self.takes is None else {*self.takes, *self.options}
        return {name: value for name, value in options.items() if name in names}

    @property
    def is_plain(self) -> bool:
        """Whether the oracle is then the unmodified reference, for which the catalogue is written."""
        rest = replace(self, supports=(), logged_loss="objective", takes=None, defaults=None)
        return rest == Declaration(supports=()) and self.own_options.fitted(BASE) == BASE

    def described(self) -> dict[str, Any]:
        """The differences from a plain subject, fit for JSON."""
        entries = {name: value for name, value in vars(self).items() if value != getattr(Declaration(), name)}
        # The statuses show what these do.
        for name in ("supports", "takes", "has_custom_loss_type", "when_absent", "defaults"):
            entries.pop(name, None)
        entries |= entries.pop("conventions", {})
        return {name: as_json(value) for name, value in entries.items()}


def as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): as_json(item) for name, item in value.items()}
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and abs(value) < float("inf")):
        return value
    return f"{getattr(value, '__qualname__', type(value).__name__)}()" if callable(value) else repr(value)


def merged(defaults: dict[str, Any], trainer_class: object) -> Any:
    """What the suite knows of a kind of trainer, and over that what the trainer's class declares."""
    declared = getattr(trainer_class, "conformance", {})
    if not isinstance(declared, dict) or not all(isinstance(declared.get(name, {}), dict) for name in NESTED):
        return declared  # For validation to refuse
    return defaults | declared | {name: defaults.get(name, {}) | declared.get(name, {}) for name in NESTED}
