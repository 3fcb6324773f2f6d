"""The reference trainer, or a fork of it, as a subject."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch

from ..interface import Job, TrainedSample


@dataclass
class ReferenceSubject:
    trainer_class: Any
    fp64: bool = False
    following: Sequence[Mapping[str, torch.Tensor]] = ()  # Weights to take on after each step

    def train(self, job: Job) -> None:
        trainer = self.trainer_class(
            self.load_model(job),
            job.reward_funcs,
            self.config_class()(output_dir=job.output_dir, use_cpu=True, **job.options),
            job.rows,
            processing_class=job.load_tokenizer(),
            sampler=job.sampler,
        )
        samples = watch(trainer) if job.inspecting else []

        def report(log: dict[str, float]) -> None:
            self.finish_step()
            job.report(trainer.model, log, {name: weight.grad for name, weight in trainer.weights.items()}, samples)
            samples.clear()
            if len(job.steps) <= len(self.following):
                for name, weight in trainer.weights.items():
                    weight.detach().copy_(self.following[len(job.steps) - 1][name])

        trainer.train(report)

    def config_class(self) -> Any:
        modules = (sys.modules[cls.__module__] for cls in self.trainer_class.__mro__)
        return next(module.GRPOConfig for module in modules if hasattr(module, "GRPOConfig"))

    def load_model(self, job: Job) -> Any:
        return job.load_model().double() if self.fp64 else job.load_model()

    def finish_step(self) -> None:
        """Eager PyTorch has nothing pending."""


class ReferenceOnXla(ReferenceSubject):
    """Eager code moved to XLA as it is: what the graph counts are set against."""

    device = "xla"

    def load_model(self, job: Job) -> Any:
        import torch_xla

        return job.load_model().to(torch_xla.device())

    def finish_step(self) -> None:
        import torch_xla

        torch_xla.sync()


def watch(trainer: Any) -> list[TrainedSample]:
    """A list that fills with each completion as it is trained on."""
    samples: list[TrainedSample] = []
    batches = []
    next_micro_batch, log_probs = trainer.next_micro_batch, trainer.log_probs

    def noted_micro_batch() -> Any:
        batches.append(next_micro_batch())
        return batches[-1]

    def noted_log_probs(*args: Any, **kwargs: Any) -> Any:
        result = log_probs(*args, **kwargs)
        if torch.is_grad_enabled() and batches:
            batch = batches.pop()
            for index, (prompt, tokens) in enumerate(zip(batch.prompt_ids, batch.completion_ids, strict=True)):
                mask, advantage = batch.mask_BT[index], batch.advantages_B[index].item()
                counted = list(compress(tokens, mask.tolist()))
                samples.append(TrainedSample(prompt, counted, advantage, result[0][index][mask].tolist()))
        return result

    trainer.next_micro_batch, trainer.log_probs = noted_micro_batch, noted_log_probs
    return samples
