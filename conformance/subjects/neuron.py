"""The static-shape trainer, on one of its back ends, as a subject."""

import os
from itertools import compress
from typing import Any

import neuron_impl

from ..interface import Job, TrainedSample
from .callback import QUIET, Reporter
from .configs import config_class_of


class NeuronSubject:
    def __init__(self, backend: str, trainer_class: Any = neuron_impl.NeuronGRPOTrainer) -> None:
        self.backend, self.trainer_class = backend, trainer_class
        self.device = f"xla:{os.environ['PJRT_DEVICE']}" if backend == "xla" else "cpu"

    def train(self, job: Job) -> None:
        def take_samples() -> list[TrainedSample]:
            update = trainer.last_update
            assert update
            return [
                TrainedSample(
                    each.prompt_ids,
                    list(compress(each.completion_ids, each.counted)),
                    each.advantage,
                    list(compress(values, each.counted)),
                )
                for each, values in zip(update.samples, update.values_BT.log_prob.tolist(), strict=True)
            ]

        options = job.options | job.tuning | QUIET
        trainer = self.trainer_class(
            job.load_model(),
            job.reward_funcs,
            config_class_of(self.trainer_class, neuron_impl.NeuronGRPOConfig)(
                output_dir=job.output_dir, backend=self.backend, use_cpu=self.backend == "eager", **options
            ),
            job.rows,
            processing_class=job.load_tokenizer(),
            callbacks=[Reporter(job, take_samples)],
            sampler=job.sampler,
        )
        trainer.train()
