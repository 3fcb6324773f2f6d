"""Recording a TRL trainer's inputs and log-probs, for diagnosis and for the order of its micro-batches."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ...api.job import Job, TrainedSample
from ...private.hooks import after
from ...private.trl import PREPARE_MICRO_BATCH, after_computing_log_probs
from ..callback import Reporter
from ..ranks import of_all_ranks


class ScoredRow(NamedTuple):
    """Without the padding on its left."""

    ids: list[int]
    mask: list[int]
    log_probs: dict[int, float]  # By position


@dataclass
class Scored:
    ids_BL: Tensor
    mask_BL: Tensor
    log_probs_BT: Tensor

    def rows(self) -> Iterator[ScoredRow]:
        lists = self.ids_BL.tolist(), self.mask_BL.tolist(), self.log_probs_BT.tolist()
        for ids, mask, values in zip(*lists, strict=True):
            if 1 in mask:
                start = mask.index(1)
                yield ScoredRow(ids[start:], mask[start:], dict(enumerate(values, len(ids) - len(values) - start)))


@dataclass
class MicroBatch:
    inputs: Any
    prepared: dict[str, Any]  # As it first was, since a subclass may take entries out
    scored: list[Scored] = field(default_factory=list)


class MicroBatches:
    """Those that a trainer has trained on, and their losses."""

    def __init__(self, stack: ExitStack, trainer: Any) -> None:
        self.batches: list[MicroBatch] = []
        self.losses: list[float] = []
        after(stack, trainer, PREPARE_MICRO_BATCH, self.record_micro_batch)
        after_computing_log_probs(stack, trainer, self.record_log_probs)
        after(stack, trainer, "training_step", lambda loss, *_, **__: self.losses.append(float(loss)))

    def record_micro_batch(self, inputs: Any, /, *_: Any, **__: Any) -> None:
        self.batches.append(MicroBatch(inputs, dict(inputs) if isinstance(inputs, Mapping) else {}))

    def record_log_probs(self, ids_BL: Any, mask_BL: Any, log_probs_BT: Any) -> None:
        """Only those that a gradient reaches are trained on, however often the rows are scored."""
        are_matrices = all(isinstance(each, Tensor) and each.ndim == 2 for each in (ids_BL, mask_BL, log_probs_BT))
        if self.batches and are_matrices and log_probs_BT.requires_grad and len(ids_BL) == len(log_probs_BT):
            batch, scored = self.batches[-1], Scored(ids_BL, mask_BL, log_probs_BT.detach())
            log_probs_BT.register_hook(lambda _: batch.scored.append(scored))

    def take(self) -> list[list[TrainedSample]]:
        taken, self.batches = self.batches, []
        try:
            return list(map(samples_of, taken))
        except Exception:  # A subclass may keep anything there.
            return []

    def take_loss(self) -> float:
        loss, self.losses = sum(self.losses), []
        return loss


class TrlReporter(Reporter):
    def __init__(self, job: Job, trainer: Any) -> None:
        self.micro_batches = MicroBatches(ExitStack(), trainer)
        super().__init__(job, lambda: of_all_ranks(self.micro_batches.take()))

    def on_evaluate(self, *_: Any, **__: Any) -> None:
        self.micro_batches.batches = []

    def exact(self, logs: dict[str, Any]) -> dict[str, Any]:
        """transformers 4 rounds the logged loss to four places."""
        loss = self.micro_batches.take_loss()
        was_rounded = logs["loss"] == round(logs["loss"], 4) and abs(logs["loss"] - loss) < 5.1e-5
        return logs | {"loss": loss} if was_rounded else logs


def samples_of(batch: MicroBatch) -> list[TrainedSample]:
    inputs, rows = {**batch.prepared, **batch.inputs}, [row for each in batch.scored for row in each.rows()]
    samples = []
    for index, mask_T in enumerate((inputs["completion_mask"] * inputs.get("tool_mask", 1)).bool()):
        prompt = inputs["prompt_ids"][index][inputs["prompt_mask"][index].bool()].tolist()
        completion, advantages_T = inputs["completion_ids"][index].tolist(), inputs["advantages"][index]
        counted = mask_T.nonzero()[:, 0].tolist()
        # TRL trims a micro-batch's columns, but not those of advantages for each token.
        advantage = advantages_T.item() if advantages_T.numel() == 1 else advantages_T[counted].tolist()
        log_probs = log_probs_in(rows, prompt + completion, [len(prompt) + position for position in counted])
        old_BT: Any = inputs.get("old_per_token_logps")
        old = (
            old_BT[index, counted].tolist()
            if getattr(old_BT, "shape", None) == inputs["completion_ids"].shape
            else None
        )
        samples.append(TrainedSample(prompt, [completion[position] for position in counted], advantage, log_probs, old))
    return samples


def log_probs_in(rows: list[ScoredRow], ids: list[int], positions: list[int]) -> list[float] | None:
    """A row is found by its tokens, since a subclass may reorder, split or pad what it scores."""
    if not positions:
        return []
    end = positions[-1] + 1
    matching = [row for row in rows if row.ids[:end] == ids[:end] and positions[0] in row.log_probs]
    # A masked completion may begin with the same tokens, and its log-probs are not computed.
    row = max(matching, key=lambda row: sum(row.mask[:end]), default=None)
    return [row.log_probs[position] for position in positions] if row else None
