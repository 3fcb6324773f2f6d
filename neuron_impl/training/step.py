"""One update of the weights: take rollouts as they are needed, sum their gradients, and step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from grpo_runtime.vllm.options import check_correction, warn_of_extremes

from ..algorithm.entropy import choose_tokens, share_bonus
from ..algorithm.losses import token_weights
from ..algorithm.metrics import bonus_entropy, token_metrics
from ..algorithm.objective import TokenValues, form_of
from ..kernels.token_sampling import Filters
from ..packing.planner import RowPlanner, micro_batches_per_part
from ..rollout.generate import Rollout, Sample
from .device_batch import Part, pack, unpack
from .programs import Learner
from .state import RunState


@dataclass
class Update:
    """What an update trained on, for callbacks. Row b of each tensor belongs to `samples[b]`."""

    samples: list[Sample]
    values_BT: TokenValues
    metrics: dict[str, float]


@dataclass
class Updater:
    config: Any
    learner: Learner
    planner: RowPlanner
    zeros: list[Tensor] = field(default_factory=list)
    has_mixed: bool = False

    def update(self, run: RunState, next_rollout: Callable[[], Rollout], before_step: Callable[[], None]) -> Update:
        config, placement = self.config, self.learner.placement
        self.learner.check_trainable()
        self.learner.follow_model()
        self.check_reference(run)
        if run.parts_used < len(run.parts) * config.num_iterations:
            self.weigh_parts(run)  # A callback may have changed the loss type.
        # Taken, not shared: a program uses them up, and an error could leave them half summed.
        gradients, self.zeros = self.zeros or placement.zeros(), []
        parts: list[Part] = []
        values: list[list[TokenValues]] = []
        for _ in range(config.gradient_accumulation_steps // micro_batches_per_part(config)):
            if run.parts_used == len(run.parts) * config.num_iterations:
                self.take_rollout(run, next_rollout())
            part = run.parts[run.parts_used % len(run.parts)]
            self.weigh_by_entropy(part, config.micro_batch_size, config.gradient_accumulation_steps)
            parts.append(part)
            values.append([])
            for row in part.rows:
                gradients, found = self.learner.accumulate(gradients, row, run.entropy.applied(config))
                values[-1].append(found)
            run.parts_used += 1

        norm_1, self.zeros = run.optimizer.step(placement.show_gradients(placement.summed(gradients), before_step))
        norm_1, values = self.learner.backend.download((norm_1, values))
        run.optimizer.steps_taken -= not norm_1.isfinite()
        is_taken = run.skips.allows(norm_1.item(), run.progress.global_step + 1, config.max_skipped_steps)
        update = self.summary(parts, values)
        update.metrics |= {"grad_norm": norm_1.item(), "learning_rate": run.optimizer.param_groups[0]["lr"]}
        update.metrics["skipped_steps"] = run.skips.total
        if form_of(config).entropy_bonus and is_taken:
            run.entropy.observe(bonus_entropy(update.values_BT, update.samples), config)
            update.metrics["entropy_coef"] = run.entropy.coefficient(config)
        self.sync_reference(run)
        warn_of_extremes(update.metrics)
        return update

    def check_reference(self, run: RunState) -> None:
        if self.config.beta and not run.reference_weights:
            raise ValueError("beta was 0 when the trainer was built, so no reference policy was kept.")

    def sync_reference(self, run: RunState) -> None:
        config = self.config
        due = (run.progress.global_step + 1) % config.ref_model_sync_steps == 0
        # The first step mixes in nothing if it is not due, so that the graph is not compiled in mid-run.
        if config.sync_ref_model and (due or not self.has_mixed):
            run.reference_weights = self.learner.mix(run.reference_weights, config.ref_model_mixup_alpha * due)
            self.has_mixed = True

    def take_rollout(self, run: RunState, rollout: Rollout) -> None:
        config = self.config
        run.parts = self.prepare(rollout, run, micro_batches_per_part(config) * config.micro_batch_size)
        self.weigh_parts(run)
        run.parts_used = 0
        run.unlogged.add(rollout.trained_metrics)

    def weigh_parts(self, run: RunState) -> None:
        config = self.config
        updates_per_rollout = config.steps_per_generation / config.gradient_accumulation_steps
        self.weigh_tokens(samples_of(run.parts), config.micro_batch_size, updates_per_rollout)

    def weigh_tokens(self, samples: list[Sample], micro_batch_size: int, scale: float) -> None:
        weights = token_weights([sum(sample.counted) for sample in samples], micro_batch_size, self.config)
        for sample, weight in zip(samples, weights, strict=True):
            sample.token_weight = weight * scale

    def prepare(self, rollout: Rollout, run: RunState, part_size: int) -> list[Part]:
        """Pack a rollout into parts, and work out everything that stays fixed while it is trained on."""
        config, samples, learner = self.config, rollout.samples, self.learner
        learner.follow_model()
        parts = [self.pack(each) for each in in_pieces(samples, part_size)]
        rows = [row for part in parts for row in part.rows]
        if run.reference_weights:  # Also while beta is 0, as a callback may raise it before the rollout is used up
            with learner.placement.set_to(run.reference_weights):
                for row in rows:
                    row.ref_log_probs_T = learner.score(row)[0]
        kl_in_reward = config.algorithm == "rloo" and config.beta > 0
        if len(parts) > 1 or kl_in_reward:  # Else the first pass comes before any step, and gives the old log-probs.
            for row in rows:
                row.old_log_probs_T, row.has_old = learner.score(row)[0], True
        if samples[0].sampler_log_probs:
            check_correction(config)
            self.take_out_filters(parts)
        rollout.set_advantages(config, self.completion_kl(parts) if kl_in_reward else None)
        return parts

    def take_out_filters(self, parts: list[Part]) -> None:
        """A sampler's log-probs are among the tokens that it kept. Left so, its ratios would all be under 1."""
        if (filters := Filters.of(self.config)) == Filters():
            return
        masses = [[self.learner.kept_log_mass(row, filters) for row in part.rows] for part in parts]
        for part, read in zip(parts, self.learner.backend.download(masses), strict=True):
            for sample, mass_T in zip(part.samples, part.by_sample(read), strict=True):
                sample.sampler_log_probs = (mass_T.new_tensor(sample.sampler_log_probs) + mass_T).tolist()

    def pack(self, samples: list[Sample]) -> Part:
        return pack(samples, self.planner, self.learner.backend, self.learner.placement.ranks)

    def completion_kl(self, parts: list[Part]) -> Tensor:
        pairs = [[(row.old_log_probs_T, row.ref_log_probs_T) for row in part.rows] for part in parts]
        gaps = [
            gap_T
            for part, read in zip(parts, self.learner.backend.download(pairs), strict=True)
            for gap_T in part.by_sample([old_T - ref_T for old_T, ref_T in read])
        ]
        masks = [torch.tensor(sample.counted) for sample in samples_of(parts)]
        return torch.stack([gap_T[mask_T].sum() for gap_T, mask_T in zip(gaps, masks, strict=True)])

    def weigh_by_entropy(self, part: Part, micro_batch_size: int, micro_batches: int) -> None:
        share, micro_batch_samples = self.config.top_entropy_quantile, in_pieces(part.samples, micro_batch_size)
        for sample in part.samples:
            sample.chosen = None
        if share < 1:
            read = self.learner.backend.download([self.learner.score(row)[1] for row in part.rows])
            entropies = in_pieces([values_T.tolist() for values_T in part.by_sample(read)], micro_batch_size)
            for samples, own in zip(micro_batch_samples, entropies, strict=True):
                choose_tokens(samples, own, share)
        for samples in micro_batch_samples:
            share_bonus(samples, micro_batches)

    def measure(self, rollout: Rollout, run: RunState) -> dict[str, float]:
        """The metrics of a rollout and of an update on it, without the update."""
        size = len(rollout.samples)
        self.check_reference(run)
        (part,) = self.prepare(rollout, run, size)
        self.weigh_tokens(rollout.samples, size, scale=1)
        self.weigh_by_entropy(part, size, micro_batches=1)
        values = self.learner.measure(part.rows, run.entropy.applied(self.config))
        return self.summary([part], [values]).metrics | rollout.metrics | rollout.trained_metrics

    def summary(self, parts: list[Part], values: list[list[TokenValues]]) -> Update:
        samples, values_BT = samples_of(parts), unpack(parts, values)
        metrics = token_metrics(values_BT, samples, self.config)
        if not self.config.beta or self.config.algorithm == "rloo":
            del metrics["kl"]
        metrics["padding_ratio"] = 1 - sum(part.used_tokens for part in parts) / sum(part.tokens for part in parts)
        return Update(samples, values_BT, metrics)


def samples_of(parts: list[Part]) -> list[Sample]:
    return [sample for part in parts for sample in part.samples]


def in_pieces(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
