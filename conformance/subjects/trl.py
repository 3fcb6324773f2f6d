"""TRL's GRPOTrainer, or a subclass of it, as a subject."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

import torch
import trl
from datasets import Dataset

from ..interface import Job, TrainedSample, Unsupported
from .callback import QUIET, Reporter
from .configs import config_class_of


@dataclass
class TrlSubject:
    trainer_class: Any = trl.GRPOTrainer

    def train(self, job: Job) -> None:
        if job.options["gradient_accumulation_steps"] % job.options.get("steps_per_generation", 1):
            raise Unsupported("TRL shuffles a rollout before it divides it between steps.")
        config_class = config_class_of(self.trainer_class, trl.GRPOConfig)
        known = {option.name for option in fields(config_class)}
        tuning = {name: value for name, value in job.tuning.items() if name in known}
        trainer = self.trainer_class(
            model=job.load_model(),
            reward_funcs=job.reward_funcs,
            args=config_class(output_dir=job.output_dir, use_cpu=True, **job.options | tuning | QUIET),
            train_dataset=Dataset.from_list(job.rows),
            processing_class=job.load_tokenizer(),
        )
        if job.sampler:
            trainer.model.generate = playing(job.sampler)
        trainer.add_callback(Reporter(job, watch(trainer)))
        trainer.train()


def playing(sampler: Callable[..., list[list[int]]]) -> Callable[..., torch.Tensor]:
    def generate(input_ids: torch.Tensor, attention_mask: torch.Tensor, **_: Any) -> torch.Tensor:
        prompts = [ids[mask.bool()].tolist() for ids, mask in zip(input_ids, attention_mask, strict=True)]
        return torch.cat([input_ids, input_ids.new_tensor(sampler(prompts))], dim=1)

    return generate


def watch(trainer: Any) -> Callable[[], list[TrainedSample]]:
    """Look in on two private methods. If a release or a subclass goes round them, only the diagnosis is lost."""
    samples: list[TrainedSample | None] = []
    scored: list[Any] = []
    compute_loss = getattr(trainer, "_compute_loss", None)
    score = getattr(trainer, "_get_per_token_logps_and_entropies", None)
    if not compute_loss or not score:
        return list

    def noted_score(*args: Any, **kwargs: Any) -> Any:
        result = score(*args, **kwargs)
        scored[:] = [result]
        return result

    def noted_loss(model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        scored.clear()
        loss = compute_loss(model, inputs, *args, **kwargs)
        try:
            samples.extend(samples_of(inputs, scored[0][0] if scored else None))
        except Exception:
            samples.append(None)
        return loss

    def take() -> list[TrainedSample]:
        taken, samples[:] = list(samples), []
        return [] if None in taken else list(filter(None, taken))

    trainer._compute_loss, trainer._get_per_token_logps_and_entropies = noted_loss, noted_score
    return take


def samples_of(inputs: dict[str, Any], log_probs_BT: torch.Tensor | None) -> list[TrainedSample]:
    return [
        TrainedSample(
            inputs["prompt_ids"][index][inputs["prompt_mask"][index].bool()].tolist(),
            inputs["completion_ids"][index][mask].tolist(),
            inputs["advantages"][index].item(),
            None if log_probs_BT is None else log_probs_BT[index][mask].tolist(),
        )
        for index, mask in enumerate(inputs["completion_mask"].bool())
    ]
