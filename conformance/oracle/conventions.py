"""The oracle for conventions that the reference has no option for."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor

from ..api.job import Job, Unsupported
from . import load
from .trainer import OracleTrainer, Variant

if TYPE_CHECKING:
    from reference.advantages import Groups, TokenGroups
    from reference.losses import LossInputs

# The run in fp32 sets the bounds. In a group of equal rewards, a smaller epsilon would blow its rounding up into a
# whole advantage, and so excuse the same fault in the subject.
EXCUSED_EPSILON = 1e-4


class EverySoOften:
    """A schedule that moves on every `interval` steps."""

    def __init__(self, schedule: Any, interval: int) -> None:
        self.schedule, self.interval, self.steps, self.get_last_lr = schedule, interval, 0, schedule.get_last_lr

    def step(self) -> None:
        self.steps += 1
        if not self.steps % self.interval:
            self.schedule.step()


class ConventionsTrainer(OracleTrainer):
    def __init__(self, model: Any, config: Any, job: Job, variant: Variant) -> None:
        super().__init__(model, config, job, variant)
        self.tokens_of_step: dict[int, int] = {}
        if self.declared.decay_by_name and config.weight_decay:
            self.decay_by_name()
        uses = config.micro_batches_per_rollout * config.num_iterations
        if self.declared.schedule_by_rollout and (interval := uses // config.gradient_accumulation_steps) > 1:
            rollouts = math.ceil(self.state.max_steps / interval)
            self.schedule: Any = EverySoOften(
                load.module("model").build_schedule(self.optimizer, rollouts, config), interval
            )

    def decay_by_name(self) -> None:
        """By default as transformers does, so DoRA's magnitudes and linear attention's rates decay too."""
        if isinstance(parts := self.declared.decay_by_name, bool):
            names = transformers.Trainer.get_decay_parameter_names(None, self.model)
        else:
            names = [name for name in self.weights if not any(part in name for part in parts)]
        decayed, spared = self.optimizer.param_groups
        decayed["params"] = [weight for name, weight in self.weights.items() if name in names]
        spared["params"] = [weight for name, weight in self.weights.items() if name not in names]

    def fixed_log_probs(self, prompt_ids: Any, completion_ids: Any, weights: Any = None, *args: Any, **kw: Any) -> Any:
        if not (weights and self.declared.reference_without_adapter and hasattr(self.model, "disable_adapter")):
            return super().fixed_log_probs(prompt_ids, completion_ids, weights, *args, **kw)
        with self.model.disable_adapter():
            return super().fixed_log_probs(prompt_ids, completion_ids, None, *args, **kw)

    def reward(self, trajectories: Any, texts: list[str]) -> list[list[float]]:
        self.given = super().reward(trajectories, texts)
        if not self.declared.unscored_as_zero:
            return self.given
        return [[0.0] * len(each) if all(map(math.isnan, each)) else each for each in self.given]

    def log_rollout(self, metrics: dict[str, float]) -> None:
        """Only the total counts a missing reward as 0. Each function's own statistics leave it out."""
        if self.declared.unscored_as_zero and "reward" in metrics:
            given_PGF = self.reward_weights_F.new_tensor(self.given).unflatten(0, (-1, self.args.num_generations))
            own = load.module("metrics").reward_metrics(self.reward_names, given_PGF, self.reward_weights_F)
            metrics = own | {name: value for name, value in metrics.items() if not name.startswith("rewards/")}
        super().log_rollout(metrics)

    def advantages(self, groups: "Groups") -> Tensor:
        advantages_PG, limit = super().advantages(groups), self.declared.advantage_clamp
        if not self.variant.fp64 and self.args.std_epsilon < EXCUSED_EPSILON:
            with self.options(std_epsilon=EXCUSED_EPSILON):
                flat_P1 = load.module("advantages").is_flat(groups.rewards_PG)[:, None]
                advantages_PG = torch.where(flat_P1, super().advantages(groups), advantages_PG)
        return advantages_PG.clamp(-limit, limit) if limit else advantages_PG

    def token_advantages(self, groups: "TokenGroups", advantages_PG: Tensor) -> Tensor | None:
        given_PGT = super().token_advantages(groups, advantages_PG)
        if not (self.declared.kl_in_reward and self.args.beta):
            return given_PGT
        objective = load.module("objective")
        estimate = objective.KL_ESTIMATORS[self.args.kl_estimator](groups.ref_log_probs_PGT - groups.old_log_probs_PGT)
        kl_PGT = torch.where(groups.mask_PGT, objective.clamped(estimate, self.args.kl_clamp), 0)
        to_come_PGT = kl_PGT.flip(-1).cumsum(-1).flip(-1)
        return (advantages_PG[..., None] if given_PGT is None else given_PGT) - self.args.beta * to_come_PGT

    def loss(self, batch: "LossInputs") -> Tensor:
        args, declared = self.args, self.declared
        if declared.token_mean_over == "step":
            batch.mean_tokens = max(self.count_tokens_of_step(batch), 1) / args.gradient_accumulation_steps
        if declared.kl_in_reward or not args.beta or declared.kl_mean == "loss":
            with self.options(beta=0.0) if declared.kl_in_reward else nullcontext():
                return self.loss_with_bonus(batch)
        kl_term = args.beta * self.mean(load.module("objective").kl_term(batch, args), batch, declared.kl_mean)
        with self.options(beta=0.0):
            return self.loss_with_bonus(batch) + kl_term

    def loss_with_bonus(self, batch: "LossInputs") -> Tensor:
        if self.declared.entropy_mean == "micro-batch" or not batch.entropy_coef:
            return super().loss(batch)
        bonus = batch.entropy_coef * self.mean(batch.entropy_BT, batch, self.declared.entropy_mean)
        return super().loss(replace(batch, entropy_coef=0.0)) - bonus

    def mean(self, values_BT: Tensor, batch: "LossInputs", over: str) -> Tensor:
        """Over "tokens", as DAPO averages, or as the run's own "loss" does."""
        _, average = load.module("losses").LOSS_TYPES["dapo" if over == "tokens" else vars(self.args)["loss_type"]]
        return average(values_BT, batch, self.args)

    def options(self, **values: Any) -> AbstractContextManager[Any]:
        return patch.dict(vars(self.args), values)

    def count_tokens_of_step(self, batch: "LossInputs") -> int:
        """The step's first micro-batch has been taken when this is first asked, and the others are next."""
        if self.state.global_step not in self.tokens_of_step:
            others = self.args.gradient_accumulation_steps - 1
            if len(self.loop.unused) < others or not self.loop.rollout:
                raise Unsupported("A step's tokens cannot be counted before its last rollout is sampled.")
            rows = [row for each in self.loop.unused[:others] for row in each]
            self.tokens_of_step[self.state.global_step] = int(
                batch.mask_BT.sum() + self.loop.rollout.mask_BT[rows].sum()
            )
        return self.tokens_of_step[self.state.global_step]
