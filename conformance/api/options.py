"""The options that a subject has, and fitting a run to them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from scenarios.kinds import Run
from scenarios.runs import GRPO_ONLY

# No scenario can be run without these.
REQUIRED = ("num_generations", "per_device_train_batch_size", "max_completion_length", "learning_rate", "max_steps")
# What a trainer does if it has no such option, where that is not the reference's default
WHEN_ABSENT = {
    "loss_type": "grpo",
    "use_bias_correction_kl": False,
    "shuffle_dataset": False,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "vllm_sync": "merged",
}
ADAM_OPTIONS = ("optim", "adam_beta1", "adam_beta2", "adam_epsilon")
# A scenario that sets one of these needs the term, at any strength. Its controls show if the subject's is too weak.
STRENGTHS = ("beta", "weight_decay")
# Of one weight of the suite's models. Adam moves a weight by about its learning rate, and SGD by this times its own.
TYPICAL_GRADIENT = 0.02


@dataclass(frozen=True)
class SubjectOptions:
    takes: Collection[str] | None = None  # Or all
    fixed: Mapping[str, Any] = field(default_factory=dict)
    when_absent: Mapping[str, Any] = field(default_factory=dict)  # For every option of the reference

    def can_set(self, name: str) -> bool:
        return name not in self.fixed and (self.takes is None or name in self.takes)

    def value(self, name: str) -> Any:
        """Of an option that cannot be set."""
        return self.fixed.get(name, self.when_absent.get(name))

    @property
    def has_only_adam(self) -> bool:
        return not self.can_set("optim") and self.value("optim") != "sgd"

    def will_do(self, name: str, wanted: Any) -> bool:
        """Whether the subject's own value serves a scenario that asks for this one."""
        value = self.value(name)
        if name == "seed" or (name in ADAM_OPTIONS and self.has_only_adam):
            return True
        return value == wanted or not (value or wanted) or (name in STRENGTHS and bool(value and wanted))

    def unsplit(self, run: Run) -> Run:
        """A run in which the subject samples is about that, and one micro-batch can hold as many completions."""
        count, is_sampled = run.options["gradient_accumulation_steps"], run.live or run.recording.answers
        if not is_sampled or self.can_set("gradient_accumulation_steps") or "steps_per_generation" in run.options:
            return run
        size = count * run.options["per_device_train_batch_size"]
        whole = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": size}
        return replace(run, options={**run.options, **whole})

    def lacking(self, run: Run) -> list[str]:
        run = self.unsplit(run)
        pinned = (name for name in run.options if name in run.pinned)
        return [name for name in pinned if not self.can_set(name) and not self.will_do(name, run.options[name])]

    def fitted(self, run: Run) -> Run:
        """What a scenario is about stays as it is, since its controls are run on the oracle alone."""
        run = self.unsplit(run)
        own = {
            name: self.value(name)
            for name in (*run.options, *self.fixed)
            if not self.can_set(name) and (name in self.fixed or name in self.when_absent) and name != "seed"
            if run.algorithm == "grpo" or name not in GRPO_ONLY
            if name not in run.pinned or self.will_do(name, run.options.get(name))
        }
        options = {**run.options, **own}
        if self.has_only_adam:
            options["optim"] = self.value("optim")
            if run.options["optim"] == "sgd" or options.get("adam_epsilon") != run.options.get("adam_epsilon"):
                options["learning_rate"] *= step_size(run.options) / step_size(options)
        return replace(run, options=options)

    def refusal(self, run: Run) -> str:
        """Why the subject cannot make the run, and what would let it. Empty if it can."""
        names = self.lacking(run)
        if not names:
            return ""
        wanted = ", ".join(f"{name}={run.options[name]!r}" for name in names)
        fixed = [f"has {name} fixed at {self.fixed[name]!r}" for name in names if name in self.fixed]
        absent = [name for name in names if name not in self.fixed]
        reasons = " and ".join(fixed + [f"has no option {', '.join(absent)}"] * bool(absent))
        return f"This needs {wanted}, and the subject {reasons}. An option that it can set belongs in `takes`."


def step_size(options: Mapping[str, Any]) -> float:
    """About how far a weight moves at a learning rate of 1."""
    if options["optim"] == "sgd":
        return TYPICAL_GRADIENT
    return TYPICAL_GRADIENT / (TYPICAL_GRADIENT + options.get("adam_epsilon", 0))
