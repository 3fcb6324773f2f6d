"""Giving a subject only the options that it takes, and reading its run as its optimizer requires."""

from dataclasses import replace
from types import SimpleNamespace

import torch

from scenarios.kinds import Run

from ..api.declaration import Declaration
from ..api.job import Job
from ..api.options import TYPICAL_GRADIENT, step_size
from ..fixtures.observation import Observation
from ..fixtures.reading import Adam, Reading
from ..oracle import load as oracle
from ..subjects.functions import FunctionsSubject
from ..subjects.loaded import LoadedSubject


def leave_out_options(subject: LoadedSubject, job: Job) -> None:
    if not isinstance(subject.adapter, FunctionsSubject):  # There the loop is the reference's, which needs them all.
        job.options = subject.declaration.given(job.options)


def with_reading(found: Observation, declaration: Declaration, run: Run) -> Observation:
    own = declaration.own_options
    clips = not own.can_set("max_grad_norm") and bool(run.options["max_grad_norm"])
    if not own.has_only_adam and not clips:
        return found
    has_norm = all("grad_norm" in step.log for step in found.steps)
    options = SimpleNamespace(**{**own.when_absent, **run.options})
    adam = adam_of(options, len(found.steps)) if own.has_only_adam else None
    limit = run.options["max_grad_norm"] if clips and has_norm else 0
    return replace(found, reading=Reading(adam, limit, hides_size=clips and not has_norm))


def adam_of(options: SimpleNamespace, steps: int) -> Adam:
    """By the run's options, and not by the subject's optimizer, which may have been set up wrongly."""
    optimizer = torch.optim.SGD([torch.zeros(1)], options.learning_rate)
    schedule, rates = oracle.module("model").build_schedule(optimizer, steps, options), []
    for _ in range(steps):
        rates += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    gain = step_size(vars(options)) / TYPICAL_GRADIENT
    return Adam(rates, options.adam_beta1, options.adam_beta2, options.adam_epsilon, gain)
