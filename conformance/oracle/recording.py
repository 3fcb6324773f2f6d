"""Reporting the steps of a reference trainer, whether it is the oracle, the installed one or a fork."""

from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ..api.job import Job, TrainedSample
from ..api.tensors import moments_of


def samples_in(batch: Any, scored: Iterable[tuple[list[int], list[int]]]) -> Iterator[TrainedSample]:
    """`batch` is the input of the loss, and `scored` has the prompt and the completion of each of its rows."""
    for row, (prompt, tokens) in enumerate(scored):
        mask_T, advantage = batch.mask_BT[row], batch.advantages_B[row].item()
        if (by_token_BT := getattr(batch, "token_advantages_BT", None)) is not None:  # An older fork has none.
            advantage = by_token_BT[row][mask_T].tolist()
        counted, log_probs = list(compress(tokens, mask_T.tolist())), batch.log_probs_BT[row][mask_T].tolist()
        yield TrainedSample(prompt, counted, advantage, log_probs, batch.old_log_probs_BT[row][mask_T].tolist())


def recording(trainer_class: type) -> Any:
    """A subclass that notes each completion as it is trained on, and can report a step."""

    class Recording(trainer_class):
        job: Job
        samples: tuple[TrainedSample, ...] = ()
        scored: list[tuple[list[int], list[int]]]

        def log_probs(self, prompt_ids: Any, completion_ids: Any, *args: Any, **kwargs: Any) -> Any:
            if torch.is_grad_enabled():
                self.scored = list(zip(prompt_ids, completion_ids, strict=True))
            return super().log_probs(prompt_ids, completion_ids, *args, **kwargs)

        def loss(self, batch: Any, *args: Any, **kwargs: Any) -> Tensor:
            self.samples += tuple(samples_in(batch, self.scored) if self.job.inspecting else ())
            return super().loss(batch, *args, **kwargs)

        def report_step(self, log: dict[str, float]) -> None:
            gradients = {name: weight.grad for name, weight in self.weights.items()}
            self.job.report(self.model, log, gradients, self.samples, moments_of(self.optimizer))
            self.samples = ()

    return Recording
