"""The reference trainer, or a fork of it, as a subject."""

import sys
from dataclasses import dataclass, fields
from itertools import compress
from typing import Any

import torch

from ..api.declaration import EXTRAS, merged
from ..api.job import Job, TrainedSample, Unsupported
from ..api.tensors import moments_of

# A gradient that is not finite is a fault to report, and not a step to skip.
STRICT = {"max_skipped_steps": 0, "save_strategy": "no"}


@dataclass
class ReferenceSubject:
    trainer_class: Any

    @property
    def conformance(self) -> dict[str, Any]:
        return merged({"supports": [*self.trainer_classes(), *EXTRAS]}, self.trainer_class)

    def trainer_classes(self) -> dict[str, Any]:
        """A package's own GRPOTrainer brings its RLOOTrainer along."""
        if any(cls.__name__ == "RLOOTrainer" for cls in self.trainer_class.__mro__):
            return {"rloo": self.trainer_class}
        package = sys.modules.get(self.trainer_class.__module__.rpartition(".")[0])
        if getattr(package, "GRPOTrainer", None) is self.trainer_class and hasattr(package, "RLOOTrainer"):
            return {"grpo": self.trainer_class, "rloo": package.RLOOTrainer}  # type: ignore[union-attr]
        return {"grpo": self.trainer_class}

    def train(self, job: Job) -> None:
        trainer = self.build(job)
        if job.resume:
            trainer.load_checkpoint(job.output_dir)
        samples = watch(trainer) if job.inspecting else []

        def report(log: dict[str, float]) -> None:
            self.finish_step()
            gradients = {name: weight.grad for name, weight in trainer.weights.items()}
            job.report(trainer.model, log, gradients, samples, moments_of(trainer.optimizer))
            samples.clear()
            self.after_report(trainer, len(job.steps))

        if job.stop_after:
            trainer.state.max_steps = job.stop_after
        trainer.train(report)
        if job.stop_after:
            trainer.save_checkpoint(job.output_dir)
        if job.saves:
            trainer.save_model()

    def build(self, job: Job) -> Any:
        trainer_class = self.trainer_classes()[job.algorithm]
        if lacking := sorted(set(job.options) - {option.name for option in fields(trainer_class.config_class)}):
            raise Unsupported(f"{trainer_class.config_class.__name__} has no option {', '.join(lacking)}.")
        try:
            config = trainer_class.config_class(output_dir=job.output_dir, use_cpu=True, **STRICT | job.options)
        except ValueError as refusal:
            raise Unsupported(str(refusal)) from refusal
        return self.new_trainer(trainer_class, config, job)

    def new_trainer(self, trainer_class: Any, config: Any, job: Job) -> Any:
        return trainer_class(
            self.load_model(job),
            job.reward_funcs,
            config,
            job.rows,
            processing_class=job.load_tokenizer(),
            **({"rollout_func": job.rollout_func} if job.rollout_func else {"sampler": job.sampler}),
        )

    def load_model(self, job: Job) -> Any:
        return job.load_model()

    def finish_step(self) -> None:
        """Eager PyTorch has nothing pending."""

    def after_report(self, trainer: Any, steps_taken: int) -> None:
        """A subject goes on from its own weights."""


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
