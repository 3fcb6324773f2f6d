"""The oracle: the core's `Trainer`, with what a subject has declared in place of the stages that it names."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..api.declaration import Declaration
from ..api.job import Job
from ..fixtures.observation import Observation
from . import load
from .replay import replayed_batches, replayed_rows

if TYPE_CHECKING:
    from reference.advantages import Groups
    from reference.config import Config, RLOOConfig
    from reference.losses import LossInputs
    from reference.trainer import Trainer
else:
    Trainer = load.module("trainer").Trainer


@dataclass(frozen=True)
class Variant:
    """How one run of the oracle differs from the reference as it stands."""

    declaration: Declaration
    fp64: bool = True
    following: Observation | None = None  # Its weights are taken on after each step, or rounding would compound.
    nudge: float = 0.0  # Added to what is compared with a threshold
    logit_shift: int = 0  # A fault to try: score each token by the logits this many places later.


class OracleTrainer(Trainer):
    def __init__(self, model: Any, config: "Config | RLOOConfig", job: Job, variant: Variant) -> None:
        self.variant, self.declared = variant, variant.declaration
        steps = variant.following.steps if variant.following else []
        self.observed = [sample for step in steps for sample in step.samples or []]
        super().__init__(
            model,
            job.reward_funcs,
            config,
            job.rows,
            processing_class=job.load_tokenizer(),
            sampler=job.sampler,
            rollout_func=job.rollout_func,
        )

    def prompt_batches(self) -> Iterator[list[dict[str, Any]]]:
        if self.args.shuffle_dataset and self.variant.following:
            return replayed_batches(self, self.train_dataset, self.variant.following)
        return super().prompt_batches()

    def micro_batch_rows(self) -> list[list[int]]:
        if self.declared.micro_batches == "observed" and self.variant.following:
            return replayed_rows(self, self.observed)
        return super().micro_batch_rows()

    def advantages(self, groups: "Groups") -> Tensor:
        if not self.variant.fp64:  # Most trainers keep their rewards in fp32, and the bounds must allow for that.
            groups = replace(groups, rewards_PGF=groups.rewards_PGF.float(), weights_F=groups.weights_F.float())
        if self.declared.advantages:
            return self.call_declared("advantages", self.declared.advantages, groups, groups.lengths_PG.shape)
        return super().advantages(groups)

    def loss(self, batch: "LossInputs") -> Tensor:
        if nudge := self.variant.nudge:
            # Uneven for the entropies, since their threshold is one of them
            noise_BT = torch.randn(batch.entropy_BT.shape, generator=torch.Generator().manual_seed(0))
            batch.entropy_BT = batch.entropy_BT + nudge * noise_BT
            batch.old_log_probs_BT = batch.old_log_probs_BT + nudge
        if self.declared.objective:
            return self.call_declared("objective", self.declared.objective, batch, ())
        return super().loss(batch)

    def micro_batch_metrics(self, batch: "LossInputs", loss: Tensor) -> dict[str, Tensor]:
        if not self.declared.objective:
            return super().micro_batch_metrics(batch, loss)
        with torch.no_grad():
            load.module("metrics").log_policy(batch, loss, self.args)
            # Another objective clips in its own way, if at all. A fork's `grpo_loss` has its logging beside it.
            package = getattr(self.declared.objective, "__module__", "").removesuffix(".objective")
            if log_objective := getattr(sys.modules.get(f"{package}.metrics"), "log_objective", None):
                log_objective(batch, loss, self.args)
        return batch.logged

    def call_declared(self, name: str, function: Callable[..., Any], inputs: object, shape: tuple[int, ...]) -> Tensor:
        result = function(inputs, self.args)
        if not isinstance(result, Tensor) or result.shape != shape:
            found = f"one of shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(f"The subject's `{name}` must return a tensor of shape {list(shape)}, not {found}.")
        return result
