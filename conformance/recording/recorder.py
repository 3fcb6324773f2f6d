"""Choosing the steps to record, copying the tensors around each, and writing them.

It only reads. Between the chosen steps nothing of it is hooked into the trainer but the start and the end of a step.
"""

import operator
import random
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from torch import Tensor

from ..api.tensors import unwrapped_name
from ..trace.folder import write_step
from ..trace.format import Header, Step
from ..trace.values import hashed
from . import SAMPLE_BYTES, WEIGHTS_BYTES
from .answers import try_answers
from .destination import begin_trace, check_destination
from .header import declaration_of, header_of, modules_with_dropout, why_no_oracle
from .notes import Notes, joined
from .places import DatasetIndex
from .view import TrainerView

SAMPLE_SEED = 0


@dataclass
class Keeping:
    copy_base: bool = False
    try_answers: bool = True
    weights_bytes: int = WEIGHTS_BYTES
    sample_bytes: int = SAMPLE_BYTES


@dataclass
class FirstSteps:
    """Of a run, wherever it resumes."""

    count: int
    after_the_last: Callable[[], None]


def view_of(trainer: Any) -> TrainerView:
    ancestors = [(cls.__module__.partition(".")[0], cls.__name__) for cls in type(trainer).__mro__]
    if ("neuron_impl", "NeuronGRPOTrainer") in ancestors:
        from .neuron import NeuronView

        return NeuronView(trainer)
    if ("swift", "GRPOTrainer") in ancestors:
        from .swift import SwiftView

        return SwiftView(trainer)
    if any(name == "UnslothGRPOTrainer" for _, name in ancestors):
        from .unsloth import UnslothView

        return UnslothView(trainer)
    if {("trl", "GRPOTrainer"), ("trl", "RLOOTrainer")}.intersection(ancestors):
        from .trl import TrlView

        return TrlView(trainer)
    if hasattr(type(trainer), "micro_batch_rows"):
        from .reference import ReferenceView

        return ReferenceView(trainer)
    raise TypeError(
        f"record takes a trainer of TRL, ms-swift, Unsloth or this project, or a subclass of one, and not "
        f"{trainer!r:.80}. Any other can write a trace by itself: see docs/concepts/traces.md."
    )


def chosen_steps(steps: Iterable[int]) -> list[int]:
    try:
        chosen = sorted(set(map(operator.index, steps)))
    except TypeError as error:
        raise TypeError(f"steps must be whole numbers, such as range(1, 5) or [100], not {steps!r:.80}.") from error
    if not chosen or chosen[0] < 1:
        raise ValueError(f"steps must name a step, and the first is 1. It is {steps!r:.80}.")
    return chosen


def with_their_rollouts(steps: list[int], config: Any) -> set[int]:
    """Also the steps since the one that sampled what these train on."""
    accumulation = config.gradient_accumulation_steps
    period = (config.steps_per_generation or accumulation) * config.num_iterations
    needed = set()
    for step in steps:
        rollout = max((step - 1) * accumulation // period - getattr(config, "vllm_overlap", False), 0)
        needed |= set(range(rollout * period // accumulation + 1, step + 1))
    return needed


class Recorder:
    def __init__(
        self, trainer: Any, folder: str | PathLike[str], steps: Iterable[int] | FirstSteps, keeping: Keeping
    ) -> None:
        self.view, self.folder, self.keeping = view_of(trainer), Path(folder).expanduser().resolve(), keeping
        self.first_steps = steps if isinstance(steps, FirstSteps) else None
        self.chosen = [] if isinstance(steps, FirstSteps) else chosen_steps(steps)
        self.steps = with_their_rollouts(self.chosen, trainer.args)
        check_destination(self.folder)
        declaration_of(self.view)
        self.index: DatasetIndex | None = None
        self.has_failed = False
        self.header: Header | None = None
        self.notes: Notes | None = None
        self.hooks, self.tensors = ExitStack(), dict[str, dict[str, Tensor]]()
        # The reference policy. A resume loads over it, so it is copied now.
        is_untrained = not trainer.state.global_step and not self.view.why_no_tensors
        self.start = self.weights_or_hashes() if is_untrained else ({}, {})
        self.view.attach(self)

    # Tensors. Every rank reads them, as they may be sharded, and rank 0 keeps them.

    def trainable(self) -> dict[str, Tensor]:
        weights = {} if self.view.why_no_tensors else self.view.weights()
        return {name: weight for name, weight in weights.items() if weight.requires_grad}

    def copies(self, tensors: dict[str, tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
        read = ((name, self.view.read(*pair)) for name, pair in tensors.items())
        return {name: tensor for name, tensor in read if self.view.is_rank_zero}

    @cached_property
    def sizes(self) -> dict[str, int]:
        """As rank 0 has them, so that all choose the same."""
        return self.view.all_gather({name: self.view.bytes_of(each) for name, each in self.trainable().items()})[0]

    @cached_property
    def sample(self) -> list[str]:
        names, room = [], self.keeping.sample_bytes
        for name in random.Random(SAMPLE_SEED).sample(sorted(self.sizes), len(self.sizes)):
            if self.sizes[name] <= room:
                names.append(name)
                room -= self.sizes[name]
        return sorted(names)

    def weights_or_hashes(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        weights = self.trainable()
        kept = weights if sum(self.sizes.values()) <= self.keeping.weights_bytes else self.sample
        hashes = {name: hashed(self.view.read(each, each)) for name, each in weights.items() if name not in kept}
        return self.copies({name: (weights[name], weights[name]) for name in kept}), hashes

    def note_state(self, when: str) -> None:
        if self.sample:
            self.tensors |= {f"{when}.{kind}": each for kind, each in self.view.state(set(self.sample)).items()}

    # The events of a step

    def begin_step(self) -> None:
        self.hooks.close()  # After a step that raised
        self.notes, number = None, self.view.trainer.state.global_step + 1
        if self.first_steps and not self.chosen:
            self.chosen = list(range(number, number + self.first_steps.count))
            self.steps = set(self.chosen)
        if number not in self.steps or self.has_failed:
            return
        self.header = self.header or self.begin(number)
        options = self.view.options()
        changed = {name: value for name, value in options.items() if value != self.header.options.get(name)}
        step = Step(step=number, time=datetime.now().isoformat(timespec="seconds"), options=changed)
        weights, step.weights = self.weights_or_hashes()
        self.tensors = {"before": weights}
        self.note_state("before")
        self.notes = Notes(step)
        self.view.watch(self.hooks, self.notes)

    def begin(self, first_step: int) -> Header:
        last = self.view.trainer.state.max_steps
        view, header = (
            self.view,
            header_of(self.view, [each for each in self.chosen if first_step <= each <= last] or [first_step]),
        )
        is_needed = not (view.why_no_tensors or why_no_oracle(view.model))
        frozen = {name: each for name, each in view.weights().items() if is_needed and not each.requires_grad}
        has_no_file = self.keeping.copy_base or not header.model.name
        copied = self.copies({name: (each, each) for name, each in frozen.items() if has_no_file or ".default" in name})
        for name, weight in frozen.items():
            if not has_no_file and ".default" not in name:
                header.model.frozen[name] = hashed(view.read(weight, weight))
        # Rotary frequencies follow from the config, and a cast of the model that has rounded them is a fault.
        buffers = {unwrapped_name(name): each for name, each in view.model.named_buffers() if "inv_freq" not in name}
        copied |= self.copies({name: (each, each) for name, each in buffers.items() if is_needed})
        weights, header.model.start = self.start
        self.start = {}, {}
        start = {"start": weights, "frozen": copied}
        self.on_rank_zero(lambda: begin_trace(self.folder, header, first_step, view.tokenizer, start))
        return header

    def before_update(self) -> None:
        if self.notes:
            view, step, weights = self.view, self.notes.step, self.trainable()
            gradients = {
                name: (weights[name], each) for name in self.sample if (each := weights[name].grad) is not None
            }
            self.tensors["gradient"] = self.copies(gradients)
            step.optimizer, step.gradient_is_clipped = view.optimizer_kind(), view.clips_before_update
            step.dropout = list(map(unwrapped_name, modules_with_dropout(view.model)))
            step.log["learning_rate"] = float(view.optimizer.param_groups[0]["lr"])
            if view.has_own_optimizer and step.optimizer in ("adamw", "sgd"):
                step.hyperparameters = view.hyperparameters()

    def after_update(self) -> None:
        if self.notes:
            weights = self.trainable()
            self.tensors["after"] = self.copies({name: (weights[name], weights[name]) for name in self.sample})
            self.note_state("after")

    def end_step(self) -> None:
        if not (notes := self.notes):
            return
        self.hooks.close()
        shares, errors = zip(*self.view.all_gather((notes.step, notes.error)), strict=True)
        self.on_rank_zero(lambda: self.write(joined(shares), notes, next(filter(None, errors), "")))
        self.notes, self.tensors = None, {}
        if self.first_steps and (self.has_failed or notes.step.step == self.chosen[-1]):
            self.first_steps.after_the_last()

    # Writing

    def write(self, step: Step, notes: Notes, error: str) -> None:
        view = self.view
        step.not_recorded |= dict(view.not_judged())
        if error:
            step.not_recorded["order"] = (
                f"The trainer keeps its data in a form that the recorder could not read: {error}"
            )
        if reason := view.why_no_tensors or why_no_oracle(view.model):
            step.not_recorded["log-probs"] = reason
        if view.why_no_tensors:
            step.not_recorded |= dict.fromkeys(("update", "optimizer state"), view.why_no_tensors)
        if len(self.sample) < len(self.sizes):
            step.sampled_tensors = self.sample
        for draw in step.draws if self.header and self.header.dataset_rows else ():
            draw.places = [self.index_for(draw.rows[0]).places_of(row) for row in draw.rows]
        if self.keeping.try_answers and notes.first_calls:
            step.answer_trials, self.keeping.try_answers = try_answers(notes.first_calls, view.tokenizer), False
        write_step(self.folder, step, self.tensors)

    def index_for(self, row: dict[str, Any]) -> DatasetIndex:
        dataset = self.view.trainer.train_dataset
        columns = [name for name in row if name in (getattr(dataset, "column_names", None) or row)]
        self.index = self.index or DatasetIndex(dataset, columns)
        return self.index

    def on_rank_zero(self, write: Callable[[], None]) -> None:
        """A trace that cannot be written is not worth the run."""
        has_failed = self.has_failed
        try:
            if self.view.is_rank_zero and not has_failed:
                write()
        except Exception as error:
            warnings.warn(f"Recording to {self.folder} has stopped: {type(error).__name__}: {error}", stacklevel=1)
            has_failed = True
        self.has_failed = any(self.view.all_gather(has_failed))
