"""The static-shape trainer, on one of its back ends, as a subject."""

import os
from itertools import compress

import neuron_impl

from ..interface import Job, TrainedSample
from .callback import QUIET, Reporter


class NeuronSubject:
    def __init__(self, backend: str) -> None:
        self.backend, self.trainer_class = backend, neuron_impl.NeuronGRPOTrainer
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
            neuron_impl.NeuronGRPOConfig(
                output_dir=job.output_dir, backend=self.backend, use_cpu=self.backend == "eager", **options
            ),
            job.rows,
            processing_class=job.load_tokenizer(),
            callbacks=[Reporter(job, take_samples)],
            sampler=job.sampler,
        )
        trainer.train()
