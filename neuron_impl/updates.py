"""One update of the weights: take rollouts as they are needed, sum their gradients, and step."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .batches import DeviceRow, pack, unpack
from .learner import Learner
from .metrics import token_metrics
from .objective import Credit, Settings, TokenValues, settings_vector, token_values
from .planner import RowPlanner, micro_batches_per_part
from .prompts import PromptOrder
from .rollout import Rollout, RolloutMaker, Sample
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

    def update(
        self, run: RunState, order: PromptOrder, roll_out: RolloutMaker, before_step: Callable[[], None]
    ) -> Update:
        config, weights = self.config, self.learner.weights
        self.learner.check_trainable()
        self.learner.follow_model()
        # Taken, not shared: a program uses them up, and an error could leave them half summed.
        gradients, self.zeros = self.zeros or run.optimizer.zeros(), []
        rows: list[DeviceRow] = []
        values = []
        for _ in range(config.gradient_accumulation_steps // micro_batches_per_part(config)):
            if run.parts_used == len(run.parts) * config.num_iterations:
                self.take_rollout(run, roll_out(order.rows(run.rollouts_taken), run.rollouts_taken, run.progress))
            for row in run.parts[run.parts_used % len(run.parts)]:
                gradients, values_xT = self.learner.accumulate(gradients, row)
                rows.append(row)
                values.append(values_xT)
            run.parts_used += 1

        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        before_step()
        norm_1, self.zeros = run.optimizer.step([weight.grad for weight in weights])  # type: ignore[misc]
        run.optimizer.zero_grad()

        norm_1, values = self.learner.backend.download((norm_1, values))
        if not norm_1.isfinite():
            run.optimizer.steps_taken -= 1
            raise FloatingPointError(
                f"The gradient of step {run.progress.global_step + 1} is not finite, so the step was not taken. "
                "Lower learning_rate, or check the scale of the rewards."
            )
        update = self.summary(rows, values)
        update.metrics |= {"grad_norm": norm_1.item(), "learning_rate": run.optimizer.param_groups[0]["lr"]}
        return update

    def take_rollout(self, run: RunState, rollout: Rollout) -> None:
        config, samples = self.config, rollout.samples
        size = micro_batches_per_part(config) * config.per_device_train_batch_size
        rollouts_per_update = config.gradient_accumulation_steps / config.steps_per_generation
        run.parts = [
            self.prepare(samples[start : start + size], run, 1 / rollouts_per_update)
            for start in range(0, len(samples), size)
        ]
        if size < len(samples):  # Else the first pass comes before any step, and gives the old log-probs itself.
            for row in (row for part in run.parts for row in part):
                row.old_log_probs_T, row.has_old = self.learner.score(row)[0], True
        run.parts_used = 0
        run.rollouts_taken += 1
        run.progress.num_input_tokens_seen += sum(len(sample.prompt_ids + sample.completion_ids) for sample in samples)
        run.unlogged.add(rollout.metrics | {"num_tokens": run.progress.num_input_tokens_seen})

    def prepare(self, samples: list[Sample], run: RunState, weight_scale: float) -> list[DeviceRow]:
        self.learner.follow_model()
        rows = pack(samples, self.planner, self.learner.backend, weight_scale)
        if self.config.beta:
            if not run.reference_weights:
                raise ValueError("beta was 0 when the trainer was built, so no reference policy was kept.")
            with self.learner.weights_set_to(run.reference_weights):
                for row in rows:
                    row.ref_log_probs_T = self.learner.score(row)[0]
        return rows

    def measure(self, samples: list[Sample], run: RunState) -> dict[str, float]:
        """The metrics of an update on `samples`, without the update."""
        rows = self.prepare(samples, run, weight_scale=1)
        settings = Settings(*settings_vector(self.config, has_old=False).unbind())
        read = self.learner.backend.download(
            [(*self.learner.score(row), row.ref_log_probs_T, *row.credit) for row in rows]
        )
        values = [
            torch.stack(token_values(log_probs_T, entropy_T, log_probs_T, ref_T, Credit(*credit), settings))
            for log_probs_T, entropy_T, ref_T, *credit in read
        ]
        return self.summary(rows, values).metrics

    def summary(self, rows: list[DeviceRow], values: list[Tensor]) -> Update:
        values_BT, counted_BT = unpack(rows, values)
        metrics = token_metrics(values_BT, counted_BT, with_kl=self.config.beta > 0)
        metrics["padding_ratio"] = 1 - sum(row.used_tokens for row in rows) / sum(len(row.row.ids_N) for row in rows)
        return Update([sample for row in rows for sample in row.samples], values_BT, metrics)
