"""The static-shape trainer, on one of its back ends, as a subject."""

import os
from dataclasses import fields
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor

import neuron_impl
from neuron_impl.parallel.manual_tp_fsdp import ManualPlacement

from ..api.declaration import EXTRAS, merged
from ..api.job import Job, TrainedSample
from ..api.settings import Settings
from .arguments import inputs_for, optional_arguments
from .callback import QUIET, Reporter
from .configs import config_class_of
from .declarations import DEFAULTS
from .reference import STRICT


class Shard:
    """A rank's plain tensor under manual sharding, with what the suite uses of a DTensor."""

    def __init__(self, placement: ManualPlacement, weight: Tensor, shard: Tensor) -> None:
        self.requires_grad, self.nbytes = weight.requires_grad, shard.nbytes
        self.device = torch.device("cpu") if shard.device.type == "xla" else shard.device  # It has no SPMD shards.
        self.numel, self.full_tensor = placement.full_shape(weight).numel, partial(placement.full_tensor, weight, shard)


def samples_of(update: Any) -> list[TrainedSample]:
    return [
        TrainedSample(
            each.prompt_ids,
            list(compress(each.completion_ids, each.counted)),
            each.advantage,
            list(compress(values, each.counted)),
        )
        for each, values in zip(update.samples, update.values_BT.log_prob.tolist(), strict=True)
    ]


class StaticReporter(Reporter):
    def moments(self, model: Any, optimizer: Any) -> Any:
        """Where the suite cannot ask for SGD, it reads each gradient's size from the first moments."""
        if "optim" in self.job.options or self.job.devices > 1 or not self.job.inspecting:
            return super().moments(model, optimizer)
        names = {weight: name for name, weight in model.named_parameters()}
        return dict(zip(map(names.get, optimizer.weights), optimizer.to_host(optimizer.moments[0]), strict=True))


class NeuronSubject:
    has_our_client = static_shapes = True

    def __init__(self, backend: str, trainer_class: Any = None) -> None:
        classes = [trainer_class] if trainer_class else [neuron_impl.NeuronGRPOTrainer, neuron_impl.NeuronRLOOTrainer]
        self.backend, self.trainer_class = backend, classes[0]
        self.trainer_classes = {cls.config_base.algorithm: cls for cls in classes}
        self.compiler = Settings.current().compiler
        devices = {"xla": f"xla:{os.environ.get('PJRT_DEVICE')}", "compile": f"compile:{self.compiler}"}
        self.device, self.spmd, self.gathers_in_graphs = (
            devices.get(backend, "cpu"),
            backend == "xla",
            backend != "eager",
        )
        self.applies_tuning = {option.name for option in fields(neuron_impl.NeuronGRPOConfig)}
        refused = ["activated_lora"] + ["linear_attention"] * (backend == "xla")  # XLA lacks its triangular solve.
        inputs = [name for name in inputs_for(classes[0]) if name not in refused]
        declared = {"supports": [*self.trainer_classes, *EXTRAS, *inputs]}
        self.conformance = merged(declared | {"defaults": None if trainer_class else DEFAULTS}, classes[0])

    def train(self, job: Job) -> None:
        def seen(weight: Any, tensor: Any) -> Any:
            if tensor is not None and isinstance(trainer.placement, ManualPlacement):
                return Shard(trainer.placement, weight, tensor)
            return tensor

        options, trainer_class = STRICT | job.options | job.tuning | QUIET, self.trainer_classes[job.algorithm]
        # A recorded run may never reach its largest bucket, which would be compiled for nothing.
        options |= {"compiler": self.compiler, "try_largest_first": job.sampler is None}
        options |= {"use_cpu": self.backend != "xla" and job.device == "cpu", "xla_replay": not Settings.current().lazy}
        options.setdefault("bf16", False)
        if job.skips_self_checks:
            options |= {"verify_model": False, "try_largest_first": False}
        if job.devices > 1 and "WORLD_SIZE" not in os.environ:
            options["spmd_devices"] = job.devices
        trainer: Any = trainer_class(
            job.model_path if job.by_name else job.load_model(),
            job.reward_funcs,
            config_class_of(trainer_class, trainer_class.config_base)(
                output_dir=job.output_dir, backend=self.backend, **options
            ),
            job.rows,
            processing_class=None if job.by_name else job.load_tokenizer(),
            callbacks=[StaticReporter(job, lambda: samples_of(trainer.last_update), seen)],
            sampler=job.sampler,
            **optional_arguments(job),
        )
        self.check(trainer)
        job.after_setup()
        trainer.train(resume_from_checkpoint=job.resume)
        if job.saves:
            trainer.save_model()

    def check(self, trainer: Any) -> None:
        """Of a trainer that is built, and has not begun."""


class TrainiumSubject(NeuronSubject):
    """One process for each core, which is the style that AWS documents."""

    hardware, holds_cores, world_sizes = "NEURON", True, (1, 2, 8, 32)

    def __init__(self) -> None:
        super().__init__("xla")
        self.device, self.spmd = f"xla:{self.hardware}", False

    def check(self, trainer: Any) -> None:
        if trainer.backend.hardware != self.hardware:
            raise RuntimeError(f"The trainer is on {trainer.backend.hardware}, and not on a Neuron core.")
