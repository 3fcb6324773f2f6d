"""One optimizer step: take rollouts as they are needed, accumulate their gradients, and update the weights."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, TypeVar

import torch
from torch import Tensor

from grpo_runtime.vllm.options import check_correction, warn_of_extremes

from ..algorithm.entropy import set_bonus_weights, set_entropy_mask
from ..algorithm.losses import token_weights
from ..algorithm.metrics import bonus_entropy, token_metrics
from ..algorithm.objective import TokenValues, loss_spec
from ..options import NeuronOptions
from ..packing.buckets import RowShape
from ..packing.planner import micro_batches_packed_together
from ..rollout.generate import Rollout
from ..torch_private import tree_leaves
from ..types import SamplingFilters, Trajectory
from .device_batch import DeviceRow, PackedBatch, Packer, trajectories_of, unpack
from .flat_groups import STEPS_THAT_REPAY_A_GRAPH, needs_advantage
from .programs import Learner, Scored
from .router_loss import balance
from .state import RunState

T = TypeVar("T")


@dataclass
class Update:
    """What an update trained on, for callbacks. Row b of each tensor belongs to `samples[b]`."""

    samples: list[Trajectory]
    values_BT: TokenValues
    metrics: dict[str, float]


@dataclass
class Updater:
    config: NeuronOptions
    learner: Learner
    packer: Packer
    router_coef: float = 0.0
    zeros: list[Tensor] = field(default_factory=list)  # From the last step, to accumulate the next gradient in
    has_mixed: bool = False
    # The shapes of the rows that have been packed for training and for evaluation, and that have taken both passes
    trained_shapes: set[RowShape] = field(default_factory=set)
    measured_shapes: set[RowShape] = field(default_factory=set)
    shapes_met: set[Hashable] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.placement, self.backend = self.learner.placement, self.learner.backend

    def skips_flat_rows(self, run: RunState) -> bool:
        """Sharded weights need the same passes in every process."""
        config, topology = self.config, self.placement.topology
        is_wanted = config.skip_flat_groups
        if is_wanted is None:
            is_wanted = self.backend.name == "eager" or run.progress.max_steps >= STEPS_THAT_REPAY_A_GRAPH
        can_skip = not (self.router_coef or (topology.splits_weights and topology.processes > 1))
        return is_wanted and can_skip and needs_advantage(config)

    def update(self, run: RunState, next_rollout: Callable[[], Rollout], before_step: Callable[[], None]) -> Update:
        config = self.config
        self.learner.check_trainable()
        self.learner.follow_model()
        self.check_reference(run)
        if run.batches_used < len(run.batches) * config.num_iterations:
            self.weigh_rollout(run)  # A callback may have changed the loss type.
        batches: list[PackedBatch] = []
        router_losses: list[float] = []

        def next_batches() -> Iterator[PackedBatch]:
            for _ in range(config.gradient_accumulation_steps // micro_batches_packed_together(config)):
                if run.batches_used == len(run.batches) * config.num_iterations:
                    self.take_rollout(run, next_rollout())
                batches.append(batch := run.batches[run.batches_used % len(run.batches)])
                self.weigh_by_entropy(batch, config.micro_batch_size, config.gradient_accumulation_steps)
                router_losses.extend(self.weigh_routers(batch))
                yield batch
                run.batches_used += 1

        scale, lower = run.loss_scale.value, run.loss_scale.lower_values()
        norm, values = self.step(run, next_batches(), scale, before_step)
        while config.fp16 and not math.isfinite(norm) and (scale := next(lower, 0)):
            norm, values = self.step(run, batches, scale, before_step)
        if config.fp16 and scale:
            run.loss_scale.has_worked(scale)
        is_taken = run.skips.allows(norm, run.progress.global_step + 1, config.max_skipped_steps)
        update = self.summary(batches, values)
        update.metrics |= {"grad_norm": norm, "learning_rate": run.optimizer.param_groups[0]["lr"]}
        update.metrics["skipped_steps"] = run.skips.total
        if router_losses:
            update.metrics["aux_loss"] = fmean(router_losses)
            update.metrics["loss"] += self.router_coef * fmean(router_losses)
        if loss_spec(config).entropy_bonus and is_taken:
            run.entropy.observe(bonus_entropy(update.values_BT, update.samples), config)
            update.metrics["entropy_coef"] = run.entropy.coefficient(config)
        self.sync_reference(run)
        warn_of_extremes(update.metrics)
        return update

    def step(
        self, run: RunState, batches: Iterable[PackedBatch], loss_scale: float, before_step: Callable[[], None]
    ) -> tuple[float, list[list[TokenValues]]]:
        """Gives the gradient's norm. If that is not finite, no weight has moved."""
        placement, learner, entropy_coef = self.placement, self.learner, run.entropy.applied(self.config)
        rows, values, skips = list[list[DeviceRow]](), list[list[Any]](), self.skips_flat_rows(run)
        # Taken, not shared: they are donated to a program, and an error could leave them half summed.
        gradients, self.zeros = self.zeros or placement.zeros(), []
        for batch in batches:
            rows.append(batch.rows)
            values.append([])
            for row in batch.rows:
                if skips and self.can_skip(row):
                    values[-1].append(learner.without_gradient(row))
                    continue
                gradients, found = learner.accumulate(gradients, row, entropy_coef, loss_scale)
                values[-1].append(found)
        gradients = placement.expose_gradients(placement.all_reduce_gradients(gradients), before_step)
        norm, values, self.zeros = run.optimizer.step_and_read(gradients, values)

        def finished(row: DeviceRow, read: TokenValues | Scored) -> TokenValues:
            return learner.values_on_the_host(row, read, entropy_coef) if isinstance(read, Scored) else read

        return norm, [list(map(finished, *each)) for each in zip(rows, values, strict=True)]

    def can_skip(self, row: DeviceRow) -> bool:
        """The first row of a shape takes both passes on a traced back end, so that neither compiles in mid-run."""
        shape = tuple(each.shape for each in tree_leaves(row.packed))
        if self.backend.name != "eager" and shape not in self.shapes_met:
            self.shapes_met.add(shape)
            self.learner.score(row)
            return False
        return not any(each.advantage for each in row.trajectories)

    def weigh_routers(self, batch: PackedBatch) -> list[float]:
        """Gives the balancing loss of each micro-batch, if the run has one."""
        if not self.router_coef:
            return []
        sums = self.backend.download([self.learner.routing_sums(row) for row in batch.rows])
        sums_2ME = torch.stack(batch.ranks.all_gather_dp(torch.stack(sums).sum(0))).sum(0)
        micro_batches = chunks_of(batch.trajectories, self.config.micro_batch_size)
        tokens_M = torch.tensor([sum(len(t.prompt_ids + t.completion_ids) for t in each) for each in micro_batches])
        losses_M, weights_ME = balance(sums_2ME, tokens_M)
        weights_ME = self.backend.upload(weights_ME * self.router_coef / self.config.gradient_accumulation_steps)
        for row in batch.rows:
            row.routers = row.routers[0], weights_ME
        return losses_M.tolist()

    def check_reference(self, run: RunState) -> None:
        if self.config.beta and not run.reference_weights:
            raise ValueError("beta was 0 when the trainer was built, so no reference policy was kept.")

    def sync_reference(self, run: RunState) -> None:
        """Move the reference policy towards the policy, every `ref_model_sync_steps`."""
        config = self.config
        due = (run.progress.global_step + 1) % config.ref_model_sync_steps == 0
        # The first step mixes in nothing if it is not due, so that the graph is not compiled in mid-run.
        if config.sync_ref_model and (due or not self.has_mixed):
            run.reference_weights = self.learner.mix(run.reference_weights, config.ref_model_mixup_alpha * due)
            self.has_mixed = True

    def take_rollout(self, run: RunState, rollout: Rollout) -> None:
        config = self.config
        batch_size = micro_batches_packed_together(config) * config.micro_batch_size
        run.batches = self.prepare(rollout, run, batch_size, self.trained_shapes)
        self.weigh_rollout(run)
        run.batches_used = 0
        run.unlogged.add(rollout.trained_metrics)

    def weigh_rollout(self, run: RunState) -> None:
        config = self.config
        updates_per_rollout = config.steps_per_generation / config.gradient_accumulation_steps
        self.weigh_tokens(trajectories_of(run.batches), config.micro_batch_size, updates_per_rollout)

    def weigh_tokens(self, trajectories: list[Trajectory], micro_batch_size: int, scale: float) -> None:
        weights = token_weights([sum(trajectory.counted) for trajectory in trajectories], micro_batch_size, self.config)
        for trajectory, weight in zip(trajectories, weights, strict=True):
            trajectory.token_weight = weight * scale

    def prepare(self, rollout: Rollout, run: RunState, batch_size: int, met: set[RowShape]) -> list[PackedBatch]:
        """Pack a rollout into batches, and work out everything that stays fixed while it is trained on."""
        config, trajectories, learner = self.config, rollout.trajectories, self.learner
        learner.follow_model()
        kl_in_reward = config.algorithm == "rloo" and config.beta > 0
        if not kl_in_reward:
            rollout.set_advantages(config, None)
        skips, steps = self.skips_flat_rows(run), run.progress.max_steps
        batches = [self.packer.pack(each, skips, steps, met) for each in chunks_of(trajectories, batch_size)]
        rows = [row for batch in batches for row in batch.rows]
        if run.reference_weights:  # Also while beta is 0, as a callback may raise it before the rollout is used up
            with self.placement.swapped_in(run.reference_weights):
                for row in rows:
                    row.ref_log_probs_T = learner.score(row)[0]
        if len(batches) > 1 or kl_in_reward:  # Else the first pass is on-policy, and gives the old log-probs.
            for row in rows:
                row.old_log_probs_T, row.has_old = learner.score(row)[0], True
        if trajectories[0].sampler_log_probs:
            check_correction(config)
            self.undo_filters(batches)
        if kl_in_reward:
            rollout.set_advantages(config, self.completion_kl(batches))
        return batches

    def undo_filters(self, batches: list[PackedBatch]) -> None:
        """A sampler's log-probs are among the tokens that it kept. Left so, its ratios would all be under 1."""
        if (filters := SamplingFilters.of(self.config)) == SamplingFilters():
            return
        masses = [[self.learner.kept_log_mass(row, filters) for row in batch.rows] for batch in batches]
        for batch, read in zip(batches, self.backend.download(masses), strict=True):
            for trajectory, mass_T in zip(batch.trajectories, batch.by_trajectory(read), strict=True):
                trajectory.sampler_log_probs = (mass_T.new_tensor(trajectory.sampler_log_probs) + mass_T).tolist()

    def completion_kl(self, batches: list[PackedBatch]) -> Tensor:
        pairs = [[(row.old_log_probs_T, row.ref_log_probs_T) for row in batch.rows] for batch in batches]
        gaps = [
            gap_T
            for batch, read in zip(batches, self.backend.download(pairs), strict=True)
            for gap_T in batch.by_trajectory([old_T - ref_T for old_T, ref_T in read])
        ]
        masks = [torch.tensor(trajectory.counted) for trajectory in trajectories_of(batches)]
        return torch.stack([gap_T[mask_T].sum() for gap_T, mask_T in zip(gaps, masks, strict=True)])

    def weigh_by_entropy(self, batch: PackedBatch, micro_batch_size: int, micro_batches: int) -> None:
        fraction, by_micro_batch = self.config.top_entropy_quantile, chunks_of(batch.trajectories, micro_batch_size)
        for trajectory in batch.trajectories:
            trajectory.chosen = None
        if fraction < 1:
            read = self.backend.download([self.learner.score(row)[1] for row in batch.rows])
            entropies = chunks_of([values_T.tolist() for values_T in batch.by_trajectory(read)], micro_batch_size)
            for trajectories, values in zip(by_micro_batch, entropies, strict=True):
                set_entropy_mask(trajectories, values, fraction)
        for trajectories in by_micro_batch:
            set_bonus_weights(trajectories, micro_batches)

    def measure(self, rollout: Rollout, run: RunState, all_groups: int = 1) -> Update:
        """What an update would find, without the update. The rollout is weighed already, as part of `all_groups`."""
        self.check_reference(run)
        (batch,) = self.prepare(rollout, run, len(rollout.trajectories), self.measured_shapes)
        self.weigh_by_entropy(batch, rollout.rewards.values_PGF.shape[1], all_groups)
        return self.summary([batch], [self.learner.measure(batch.rows, run.entropy.applied(self.config))])

    def summary(self, batches: list[PackedBatch], values: list[list[TokenValues]]) -> Update:
        trajectories, values_BT = trajectories_of(batches), unpack(batches, values)
        metrics = token_metrics(values_BT, trajectories, self.config)
        if not self.config.beta or self.config.algorithm == "rloo":
            del metrics["kl"]
        metrics["padding_ratio"] = 1 - sum(batch.used_tokens for batch in batches) / sum(
            batch.tokens for batch in batches
        )
        return Update(trajectories, values_BT, metrics)


def chunks_of(items: list[T], size: int) -> list[list[T]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
