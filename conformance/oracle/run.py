"""The oracle's run: the installed reference, with what the subject has declared."""

from copy import deepcopy
from dataclasses import dataclass, fields, replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from scenarios.kinds import Run

from ..api.declaration import Declaration
from ..api.job import Job
from ..api.results import Crash, Mismatch, ScenarioError
from ..fixtures.runs import Observation, observe, pristine_model
from ..subjects.reference import STRICT, ReferenceSubject
from . import load as oracle
from .replay import replayed_batches, replayed_rows

# A step that takes a weight this far from its start has failed already, and could make the oracle overflow.
WILD = 30


@dataclass(kw_only=True)
class Oracle(ReferenceSubject):
    declaration: Declaration
    fp64: bool = True
    following: Observation | None = None  # Its weights are taken on after each step, or rounding would compound.
    nudge: float = 0.0  # Added to what is compared with a threshold
    logit_shift: int = 0  # A fault to try: score each token by the logits this many places later.

    def build(self, job: Job) -> Any:
        package, declared = oracle.package(), self.declaration
        trainer_class = package.RLOOTrainer if job.algorithm == "rloo" else package.GRPOTrainer
        # A subject's own options, and its own loss_type, would not pass the config's checks.
        known = {option.name for option in fields(trainer_class.config_class)}
        if job.options.get("loss_type") not in oracle.module("losses").LOSS_TYPES:
            known.discard("loss_type")
        options = {name: value for name, value in job.options.items() if name in known}
        config = trainer_class.config_class(
            output_dir=job.output_dir, use_cpu=True, **STRICT | options, **declared.conventions
        )
        vars(config).update({name: value for name, value in job.options.items() if name not in known})
        if 0 < getattr(config, "top_entropy_quantile", 1) < 1:
            config.top_entropy_quantile += self.nudge
        if getattr(config, "use_adaptive_entropy", False):
            config.entropy_target += self.nudge

        trainer = self.new_trainer(trainer_class, config, job)
        advantages, loss = trainer.advantages, trainer.loss
        if declared.advantages:
            advantages = checked(declared.advantages, "advantages", config, lambda groups: groups.lengths_PG.shape)
        if declared.objective:
            loss = checked(declared.objective, "objective", config, lambda batch: ())
        trainer.advantages = lambda groups: advantages(groups if self.fp64 else in_fp32(groups))
        trainer.loss = lambda batch: loss(self.nudged(batch))
        if declared.micro_batches == "observed" and self.following:
            observed = [sample for step in self.following.steps for sample in step.samples or []]
            trainer.micro_batch_rows = lambda: replayed_rows(trainer, observed)
        if config.shuffle_dataset and self.following:
            trainer.batches = replayed_batches(trainer, job.rows, self.following)
        return trainer

    def load_model(self, job: Job) -> Any:
        model = deepcopy(pristine_model(job))
        if self.logit_shift:
            model.register_forward_pre_hook(lambda _, a, kwargs: (a, kwargs | {"logits_to_keep": 0}), with_kwargs=True)
            model.get_output_embeddings().register_forward_hook(lambda *call: call[-1].roll(-self.logit_shift, 1))
        return model.double() if self.fp64 else model

    def after_report(self, trainer: Any, steps_taken: int) -> None:
        if not self.following:
            return
        start = self.following.start
        sane = takewhile(
            lambda step: all(((step.weights[name] - start[name]).abs() < WILD).all() for name in trainer.weights),
            self.following.steps[:steps_taken],
        )
        if len(steps := list(sane)) == steps_taken:
            for name, weight in trainer.weights.items():
                weight.detach().copy_(steps[-1].weights[name])

    def nudged(self, batch: Any) -> Any:
        if self.nudge:
            # Uneven for the entropies, since their threshold is one of them
            noise_BT = torch.randn(batch.entropy_BT.shape, generator=torch.Generator().manual_seed(0))
            batch.entropy_BT = batch.entropy_BT + self.nudge * noise_BT
            batch.old_log_probs_BT = batch.old_log_probs_BT + self.nudge
        return batch


def by_oracle(run: Run, declaration: Declaration, following: Observation | None, **how: Any) -> Observation:
    subject = Oracle(oracle.package().GRPOTrainer, declaration=declaration.for_run(run), following=following, **how)
    run = declaration.applied_to(run).plainly()
    try:
        return replace(observe(subject, run.but(bf16=False) if subject.fp64 else run), followed=following)
    except (Mismatch, Crash) as error:
        details = getattr(error, "traceback", "")
        raise ScenarioError(f"The oracle could not make this run: {error}", details) from error


def in_fp32(groups: Any) -> Any:
    """Most trainers keep their rewards in fp32, and the bounds must allow for that."""
    return replace(groups, rewards_PGF=groups.rewards_PGF.float(), weights_F=groups.weights_F.float())


def checked(function: Any, name: str, config: Any, shape_for: Any) -> Any:
    def call(inputs: Any) -> Tensor:
        result, shape = function(inputs, config), tuple(shape_for(inputs))
        if not isinstance(result, Tensor) or result.shape != shape:
            found = f"one of shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"The subject's `{name}` must return a tensor of shape {list(shape)}, not {found}.")
        return result

    return call
