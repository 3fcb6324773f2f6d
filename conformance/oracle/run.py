"""The oracle's run of a scenario."""

from copy import deepcopy
from dataclasses import dataclass, fields, replace
from typing import Any

from scenarios.kinds import Run

from ..api.declaration import FUNCTIONS, Declaration
from ..api.job import Job
from ..api.results import Crash, Mismatch, ScenarioError
from ..fixtures.observation import Observation
from ..fixtures.runs import observe, pristine_model
from . import load
from .inputs import InputsTrainer
from .recording import recording
from .rounding import Rounding, rounded_as
from .trainer import Variant

# A step that takes a weight this far from its start has failed already, and could make the oracle overflow.
DIVERGED = 30


def by_oracle(
    run: Run, declaration: Declaration, following: Observation | None, rounding: Rounding | None = None, **how: Any
) -> Observation:
    variant = Variant(declaration.for_run(run), following=following, **how)
    run = declaration.applied_to(run).plainly()
    try:
        observed = observe(Oracle(variant, rounding), run.but(bf16=False) if variant.fp64 else run)
        return replace(observed, followed=following)
    except (Mismatch, Crash) as error:
        details = getattr(error, "traceback", "")
        raise ScenarioError(f"The oracle could not make this run: {error}", details) from error


@dataclass
class Oracle:
    """The oracle as a subject, so that it is driven as any other is."""

    variant: Variant
    rounding: Rounding | None = None

    def train(self, job: Job) -> None:
        trainer_class = rounded_as(self.rounding, InputsTrainer) if self.rounding else InputsTrainer
        trainer = recording(trainer_class)(self.model(job), self.config(job), job, self.variant)
        trainer.job, following = job, self.variant.following
        to_follow = list(following.steps) if following else []

        def after_step(log: dict[str, float]) -> None:
            trainer.report_step(log)
            if following and to_follow:
                weights = to_follow.pop(0).weights
                if all(((weights[name] - following.start[name]).abs() < DIVERGED).all() for name in trainer.weights):
                    for name, weight in trainer.weights.items():
                        weight.detach().copy_(weights[name])
                else:
                    to_follow.clear()

        trainer.train(after_step)

    def model(self, job: Job) -> Any:
        model, shift = deepcopy(pristine_model(job)), self.variant.logit_shift
        if job.peft_config and self.variant.following:  # A new adapter is random.
            model.load_state_dict(self.variant.following.start, strict=False)
        if shift:
            model.register_forward_pre_hook(lambda _, a, kwargs: (a, kwargs | {"logits_to_keep": 0}), with_kwargs=True)
            model.get_output_embeddings().register_forward_hook(lambda *call: call[-1].roll(-shift, 1))
        return model.double() if self.variant.fp64 else model

    def config(self, job: Job) -> Any:
        config_class = getattr(load.module("config"), "RLOOConfig" if job.algorithm == "rloo" else "Config")
        known = {option.name for option in fields(config_class)}
        options = {name: value for name, value in job.options.items() if name in known}
        if any(getattr(self.variant.declaration, name) for name in FUNCTIONS):
            config_class = type(config_class.__name__, (config_class,), {"__getattr__": default_of_a_run})
        config = config_class(use_cpu=True, **options, **self.variant.declaration.conventions)
        # A subject's declared functions may read options that only it has.
        vars(config).update({name: value for name, value in job.options.items() if name not in known})
        if job.algorithm == "grpo":
            config.top_entropy_quantile += self.variant.nudge * (0 < config.top_entropy_quantile < 1)
            config.entropy_target += self.variant.nudge * config.use_adaptive_entropy
        return config


def default_of_a_run(config: object, name: str) -> Any:
    """For a declared function that reads an option which the core lacks, such as `use_vllm`."""
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(load.module("extras.config").RunConfig(), name)
