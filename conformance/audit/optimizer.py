"""Judging the optimizer's step and its state.

Adam turns a gradient's rounding into whole steps where it is near zero. So the step is worked out from the trainer's
gradient, which the stage before has judged.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from ..api.results import Finding
from ..oracle import load as oracle
from ..trace.folder import Trace
from ..trace.format import Hyperparameters, Step
from .bounds import Sums, tensor_findings
from .ledger import agreed, differs, unchecked

MOMENTS = {"exp_avg": "first moment", "exp_avg_sq": "second moment"}
SPARED_BY_NAME = re.compile(r"bias|norm")
WRONG_STEP = "Look at the learning rate that each group has, the bias correction, the betas, epsilon and weight decay."


def planned_rate(config: Any, step: int, rows: int | None) -> float | None:
    """By the declared schedule, unless that depends on more than the step."""
    model = oracle.module("model")
    steps = config.max_steps if config.max_steps > 0 else rows and model.count_steps(rows, config)
    try:
        schedule = model.build_schedule(torch.optim.SGD([torch.zeros(1)], config.learning_rate), steps, config)
    except (TypeError, ValueError):
        return None
    return config.learning_rate * schedule.lr_lambdas[0](step - 1) if isinstance(schedule, LambdaLR) else None


@dataclass
class Update:
    trace: Trace
    step: Step
    config: Any
    options: Mapping[str, Any]
    lost: float | None = None  # Of the weights that should move, the fraction that a 16-bit type keeps still

    def findings(self) -> Iterator[Finding]:
        step = self.step
        if step.optimizer not in ("adamw", "sgd"):
            reason = f"The oracle has AdamW and plain SGD, and the run has {step.optimizer}."
            yield from (unchecked("update", reason), unchecked("optimizer state", reason))
            return
        trainable = self.trace.header.model.trainable
        if step.hyperparameters is not None and (
            left := [name for name in trainable if name not in step.hyperparameters]
        ):
            message = f"{len(left)} of {len(trainable)} trainable weights are not in the optimizer, such as {left[0]}."
            cause = (
                "It was built before the adapter was added, or from part of the model. Freeze what it should not train."
            )
            yield differs("update", message, cause)
            return
        rate = step.log.get("learning_rate")
        planned = None if step.hyperparameters else planned_rate(self.config, step.step, self.trace.header.dataset_rows)
        if planned is None:
            yield unchecked("update", "The options do not give the learning rate, so the optimizer's own is taken.")
        elif rate is not None:
            message = f"The learning rate is {rate:.7g}, and the schedule makes it {planned:.7g}."
            cause = "The schedule is laid out over another number of steps, or is out of step with the optimizer."
            yield Finding("update", abs(rate - planned), 1e-6 * self.config.learning_rate, message, cause=cause)
        yield from self.step_findings((planned if rate is None else rate) or 0.0)

    def step_findings(self, rate: float) -> Iterator[Finding]:
        tensors = {
            kind: self.trace.tensors(self.step.step, kind)
            for kind in (
                "before",
                "after",
                "gradient",
                *(f"{when}.{each}" for when in ("before", "after") for each in (*MOMENTS, "step")),
            )
        }
        norm, limit = self.step.log.get("grad_norm", 0.0), self.config.max_grad_norm
        if not math.isfinite(norm) or not all(each.isfinite().all() for each in tensors["gradient"].values()):
            yield unchecked("update", "The gradient is not finite, so the step should be skipped.")
            return
        clip = min(limit / (norm + 1e-6), 1) if limit and not self.step.gradient_is_clipped else 1.0
        sums: dict[str, dict[str, Sums]] = {"weights": {}, **{kind: {} for kind in MOMENTS}}
        should_move = stayed = 0
        for name, after in tensors["after"].items():
            before, gradient = tensors["before"][name], tensors["gradient"].get(name)
            state = {
                kind: tensors[f"before.{kind}"][name]
                for kind in (*MOMENTS, "step")
                if name in tensors[f"before.{kind}"]
            }
            tries = []
            for settings in self.hyperparameters(name, before, rate):
                exact, rounded = (
                    stepped(self.step.optimizer, settings, before.to(dtype), gradient, clip, state)
                    for dtype in (torch.float64, before.dtype)
                )
                # Most of a step is under the spacing of a 16-bit weight, so the exact one is rounded to it too.
                right = exact["weights"].to(before.dtype) if before.itemsize < 4 else exact["weights"]
                changes = (each.double() - before.double() for each in (after, right, rounded["weights"]))
                tries.append((Sums.of(*changes), exact, rounded))
            sums["weights"][name], exact, rounded = min(tries, key=lambda each: each[0].error)
            moves = exact["weights"] != before
            should_move += int(moves.sum())
            stayed += int((moves & (exact["weights"].to(before.dtype) == before)).sum()) * (before.itemsize < 4)
            for kind in (kind for kind in MOMENTS if kind in exact and name in tensors[f"after.{kind}"]):
                sums[kind][name] = Sums.of(tensors[f"after.{kind}"][name], exact[kind], rounded[kind])
        self.lost = stayed / should_move if should_move else None
        if not should_move:
            yield unchecked("update", "No weight should move in this step, so a wrong formula would not show.")
        for finding in (
            tensor_findings("update", "The update", sums.pop("weights"), self.options) if tensors["after"] else ()
        ):
            yield replace(finding, cause=f"{finding.cause} {WRONG_STEP}".strip())
        for kind, by_name in sums.items():
            yield from (
                tensor_findings("optimizer state", f"Adam's {MOMENTS[kind]}", by_name, self.options) if by_name else ()
            )

    def hyperparameters(self, name: str, weight: Tensor, rate: float) -> list[Hyperparameters]:
        """Two, where transformers decides the decay by a layer's class, which the names do not tell."""
        if self.step.hyperparameters is not None:
            return [self.step.hyperparameters[name]]
        config, decays = self.config, {weight.ndim > 1 or self.config.decay_all_weights}
        if self.trace.header.conventions.get("decay_by_name"):
            decays.add(not SPARED_BY_NAME.search(name))
        betas, rates = (config.adam_beta1, config.adam_beta2), {config.weight_decay * each for each in decays}
        return [Hyperparameters(lr=rate, weight_decay=each, betas=betas, eps=config.adam_epsilon) for each in rates]


def stepped(
    kind: str, settings: Hyperparameters, weight: Tensor, gradient: Tensor | None, clip: float, state: dict[str, Tensor]
) -> dict[str, Tensor]:
    """The weight and the moments after PyTorch's own step, in the type of `weight`."""
    weight = weight.clone()
    weight.grad = None if gradient is None else gradient.to(weight) * clip
    if kind == "sgd":
        optimizer: Any = torch.optim.SGD([weight], settings.lr, weight_decay=settings.weight_decay, foreach=False)
    else:
        optimizer = torch.optim.AdamW([weight], foreach=False, **settings.model_dump())
        if len(state) == 3:
            optimizer.state[weight] = {
                name: each.to(torch.float64 if name == "step" else weight.dtype, copy=True)
                for name, each in state.items()
            }
    optimizer.step()
    return {"weights": weight.detach(), **optimizer.state[weight]}


def continuity_findings(trace: Trace, step: Step) -> Iterator[Finding]:
    """What a step leaves is what the next begins with."""
    number, counts = step.step, trace.tensors(step.step, "before.step")
    taken, skipped = max((int(each) for each in counts.values()), default=0), step.log.get("skipped_steps", 0)
    if (
        step.optimizer == "adamw"
        and not number - 1 - skipped <= taken <= number - 1
        and trace.header.precision != "fp16"
    ):
        message = f"Adam has counted {taken} steps before step {number}."
        yield differs(
            "optimizer state", message, "Its state was lost, as by a resume that does not load it, or is reset."
        )
    if number - 1 not in trace.steps:
        if number > 1 and number + 1 not in trace.steps:
            yield unchecked("optimizer state", "Record two steps in a row, to see it pass from one to the next.")
        return
    for suffix, what in {"": "weight", **{f".{kind}": text for kind, text in MOMENTS.items()}}.items():
        left, found = trace.tensors(number - 1, f"after{suffix}"), trace.tensors(number, f"before{suffix}")
        for name in left:
            if name not in found or not torch.equal(
                left[name].nan_to_num(), found[name].to(left[name].dtype).nan_to_num()
            ):
                message = f"The {what} of {name} is not what step {number - 1} left."
                yield differs("optimizer state", message, "Something changes or resets it between steps.")
                return
    yield agreed("optimizer state", "Each step begins with what the one before left.")
