"""The oracle: the core's `Trainer`, with what a subject has declared in place of the stages that it names."""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from ..api.declaration import Declaration
from ..api.job import Job
from ..fixtures.observation import Observation
from . import load
from .declared import call_selection, call_token_advantages, checked, refuse_near_ties
from .replay import replayed_batches
from .shuffles import places_in, replayed_rows

if TYPE_CHECKING:
    from reference.advantages import Groups, TokenGroups
    from reference.config import Config, RLOOConfig
    from reference.losses import LossInputs
    from reference.trainer import Trainer
else:
    Trainer = load.module("trainer").Trainer

AnyGroups = TypeVar("AnyGroups", bound="Groups")
NEAR = 2e-5  # To a threshold. fp32 moves a log-prob by a tenth of this.
# Logged by the oracle alone. A group's first tokens have one entropy, and if the quantile falls on it, rounding decides
# which of them count.
TIED_ENTROPIES = "oracle/tied_entropies"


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
        self.observed = [each for step in steps for each in places_in(step, config, bool(self.declared.selection))]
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
            assert self.loop.rollout
            return replayed_rows(self.loop.rollout, self.args, self.observed)
        return super().micro_batch_rows()

    def in_precision(self, groups: AnyGroups) -> AnyGroups:
        """Most trainers keep their rewards in fp32, and the bounds must allow for that."""
        if self.variant.fp64:
            return groups
        return replace(groups, rewards_PGF=groups.rewards_PGF.float(), weights_F=groups.weights_F.float())

    def selection(self, groups: "TokenGroups") -> Tensor:
        if not self.declared.selection:
            return super().selection(groups)
        return self.steadily("selection", partial(call_selection, self.declared.selection, self.args), groups)

    def advantages(self, groups: "Groups") -> Tensor:
        groups = self.in_precision(groups)
        if self.declared.advantages:
            return checked("advantages", self.declared.advantages(groups, self.args), groups.lengths_PG.shape)
        return super().advantages(groups)

    def token_advantages(self, groups: "TokenGroups", advantages_PG: Tensor) -> Tensor | None:
        if not self.declared.token_advantages:
            return super().token_advantages(groups, advantages_PG)
        call = partial(call_token_advantages, self.declared.token_advantages, self.args, advantages_PG)
        return self.steadily("token_advantages", call, groups)

    def steadily(self, name: str, call: Callable[["TokenGroups"], Tensor], groups: "TokenGroups") -> Tensor:
        result = call(self.in_precision(groups))
        if self.variant.following and not self.variant.fp64:  # This run stands for the subject's rounding.
            refuse_near_ties(name, call, groups, result, self.args.bf16)
        return result

    def loss(self, batch: "LossInputs") -> Tensor:
        if nudge := self.variant.nudge:
            # Uneven for the entropies, since their threshold is one of them
            noise_BT = torch.randn(batch.entropy_BT.shape, generator=torch.Generator().manual_seed(0))
            batch.entropy_BT = batch.entropy_BT + nudge * noise_BT
            batch.old_log_probs_BT = batch.old_log_probs_BT + nudge
        if self.declared.objective:
            return checked("objective", self.declared.objective(batch, self.args), ())
        return super().loss(batch)

    def micro_batch_metrics(self, batch: "LossInputs", loss: Tensor) -> dict[str, Tensor]:
        if (fraction := getattr(self.args, "top_entropy_quantile", 1)) < 1:
            entropies_N = batch.entropy_BT.detach()[batch.mask_BT]
            near_N = (
                (entropies_N - entropies_N.quantile(1 - fraction)).abs() < NEAR if len(entropies_N) else entropies_N
            )
            batch.log(TIED_ENTROPIES, near_N.sum() > 1)
        if not self.declared.objective:
            return super().micro_batch_metrics(batch, loss)
        with torch.no_grad():
            load.module("metrics").log_policy(batch, loss, self.args)
            # Another objective clips in its own way, if at all. A fork's `grpo_loss` has its logging beside it.
            package = getattr(self.declared.objective, "__module__", "").removesuffix(".objective")
            if log_objective := getattr(sys.modules.get(f"{package}.metrics"), "log_objective", None):
                log_objective(batch, loss, self.args)
        return batch.logged
