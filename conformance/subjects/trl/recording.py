"""Recording a TRL trainer's inputs and log-probs, for diagnosis and for the order of its micro-batches."""

from dataclasses import dataclass, field
from typing import Any

import torch

from ...api.job import Job, TrainedSample
from ...private.trl import after_computing_log_probs, after_each_call, after_preparing_micro_batch
from ..callback import Reporter


@dataclass
class MicroBatch:
    inputs: Any
    log_probs: list[Any] = field(default_factory=list)


class TrlReporter(Reporter):
    def __init__(self, job: Job, trainer: Any) -> None:
        super().__init__(job, self.take)
        self.batches: list[MicroBatch] = []
        self.losses: list[float] = []
        after_preparing_micro_batch(trainer, lambda inputs: self.batches.append(MicroBatch(inputs)))
        after_computing_log_probs(trainer, self.record_log_probs)
        after_each_call(trainer, "training_step", lambda loss: self.losses.append(float(loss)))

    def record_log_probs(self, result: Any) -> None:
        if torch.is_grad_enabled() and self.batches:
            self.batches[-1].log_probs.append(result)

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self.batches = []

    def take(self) -> list[TrainedSample]:
        taken, self.batches = self.batches, []
        try:
            return [sample for batch in taken for sample in samples_of(batch)]
        except Exception:  # A subclass may keep anything there.
            return []

    def exact(self, logs: dict[str, Any]) -> dict[str, Any]:
        """transformers 4 rounds the logged loss to four places."""
        loss, self.losses = sum(self.losses), []
        was_rounded = logs["loss"] == round(logs["loss"], 4) and abs(logs["loss"] - loss) < 5.1e-5
        return logs | {"loss": loss} if was_rounded else logs


def samples_of(batch: MicroBatch) -> list[TrainedSample]:
    inputs, log_probs_BT = batch.inputs, batch.log_probs[0][0] if len(batch.log_probs) == 1 else None
    advantages, masks_BT = inputs["advantages"], (inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()
    if log_probs_BT is not None and log_probs_BT.shape != masks_BT.shape:
        log_probs_BT = None
    return [
        TrainedSample(
            inputs["prompt_ids"][index][inputs["prompt_mask"][index].bool()].tolist(),
            inputs["completion_ids"][index][mask_T].tolist(),
            advantages[index].item() if advantages[index].numel() == 1 else None,
            None if log_probs_BT is None else log_probs_BT[index][mask_T].tolist(),
        )
        for index, mask_T in enumerate(masks_BT)
    ]
