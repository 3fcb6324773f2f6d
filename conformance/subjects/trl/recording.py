"""Looking in on a TRL trainer, to sharpen the diagnosis and to see the order of its micro-batches."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from ...api.job import Job, TrainedSample
from ..callback import Reporter


@dataclass
class MicroBatch:
    inputs: Any
    scores: list[Any] = field(default_factory=list)


class TrlReporter(Reporter):
    def __init__(self, job: Job, trainer: Any) -> None:
        super().__init__(job, self.take)
        self.batches: list[MicroBatch] = []
        self.losses: list[float] = []
        after_each_call(trainer, "_prepare_inputs", lambda inputs: self.batches.append(MicroBatch(inputs)))
        after_each_call(trainer, "_get_per_token_logps_and_entropies", self.note_scores)
        after_each_call(trainer, "training_step", lambda loss: self.losses.append(float(loss)))

    def note_scores(self, result: Any) -> None:
        if torch.is_grad_enabled() and self.batches:
            self.batches[-1].scores.append(result)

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


def after_each_call(owner: Any, name: str, note: Callable[[Any], None]) -> None:
    if method := getattr(owner, name, None):

        def noted(*args: Any, **kwargs: Any) -> Any:
            result = method(*args, **kwargs)
            note(result)
            return result

        setattr(owner, name, noted)


def samples_of(batch: MicroBatch) -> list[TrainedSample]:
    inputs, log_probs_BT = batch.inputs, batch.scores[0][0] if len(batch.scores) == 1 else None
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
