"""TRL's GRPOTrainer and RLOOTrainer, or a subclass of one, as a subject."""

import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from unittest.mock import patch

import numpy
import torch
import trl
from datasets import Dataset
from transformers import PreTrainedModel
from transformers.generation import GenerateDecoderOnlyOutput

from scenarios.kinds import Run
from scenarios.vocabulary import EOS

from ...api.declaration import merged
from ...api.job import Job, Unsupported
from ...api.known_failures import Known, shipped_failures
from ...api.results import CannotRun
from ...api.script import up_to_stop
from ...api.versions import installed_version, release_of
from ...private.trl import attach_vllm
from ..arguments import inputs_for, optional_arguments
from ..callback import QUIET
from ..configs import config_class_of
from ..declarations import DEFAULTS
from . import shims
from .options import options_of, preferred_options, translated
from .recording import TrlReporter
from .releases import LOSS_TYPES_SINCE, has_feature

CONVENTIONS = {"micro_batches": "observed", "metrics_by_micro_batch": True, "decay_by_name": True}
EVERY_RELEASE = ("resume", "streaming", "saving", "sharding", "vllm")


class TrlSubject:
    family, replaced, guards_server = "trl", shims.replaced(), False
    use_cpu, reporter_class = True, TrlReporter

    def __init__(self, trainer_class: Any = None) -> None:
        if trl.__version__.startswith("1.15.") and numpy.lib.NumpyVersion(numpy.__version__) >= "2.4.0":
            raise CannotRun("TRL 1.15 runs on a CPU only through Triton's interpreter, which needs numpy<2.4.")
        self.trainer_class = trainer_class or trl.GRPOTrainer
        is_grpo = issubclass(self.trainer_class, trl.GRPOTrainer)
        self.trainer_classes = {"grpo" if is_grpo else "rloo": self.trainer_class}
        # Before 0.22, RLOOTrainer is another trainer, which takes a reward model.
        if trainer_class is None and "reward_funcs" in inspect.signature(trl.RLOOTrainer.__init__).parameters:
            self.trainer_classes["rloo"] = trl.RLOOTrainer

    @cached_property
    def conformance(self) -> dict[str, Any]:
        return merged(self.of_its_kind(), self.trainer_class)

    def of_its_kind(self) -> dict[str, Any]:
        """What is known of any trainer that is built on this release."""
        inputs = inputs_for(self.trainer_class)
        supports, options = [*self.trainer_classes, *EVERY_RELEASE, *filter(has_feature, inputs)], {}
        if "grpo" in self.trainer_classes:
            supports += filter(has_feature, ("env_mask", "correction"))
            options = preferred_options(self.config_class("grpo"))
        own = options_of(map(self.config_class, self.trainer_classes))
        is_stock = self.trainer_class is trl.GRPOTrainer and bool(self.inherited_failures)
        return (
            CONVENTIONS | own | {"supports": supports, "options": options, "defaults": DEFAULTS if is_stock else None}
        )

    def declines(self, run: Run) -> str:
        if run.options.get("fsdp") and release_of(installed_version("torch")) < (2, 9):
            return "The suite runs TRL's FSDP2 on a CPU only with torch 2.9 or later."
        if run.options.get("fsdp") and run.interrupted_after and run.options["optim"] == "sgd":
            return "Under FSDP2, PyTorch cannot resume an optimizer that has no state."
        has_bonus = run.options.get("entropy_coef") or run.options.get("use_adaptive_entropy")
        if run.devices > 1 and (has_bonus or run.options.get("loss_type") == "bnpo" or "router_loss" in run.needs):
            return "TRL takes a micro-batch's mean on each rank, and the oracle over all ranks."
        has_filters = run.options.get("top_k") or run.options.get("top_p", 1) < 1 or run.options.get("min_p")
        if run.options.get("use_vllm") and has_filters:
            return "With filters, TRL corrects by the tokens that vLLM kept, which the suite's server does not tell."
        return ""

    @cached_property
    def applies_tuning(self) -> set[str]:
        return options_of(map(self.config_class, self.trainer_classes))["takes"]

    @cached_property
    def inherited_failures(self) -> dict[str, Known]:
        return shipped_failures(self.family)

    def config_class(self, algorithm: str) -> Any:
        base = trl.GRPOConfig if algorithm == "grpo" else trl.RLOOConfig
        return config_class_of(self.trainer_classes[algorithm], base)

    def load_model(self, job: Job) -> Any:
        return job.load_model()

    def train(self, job: Job) -> None:
        config_class = self.config_class(job.algorithm)
        options = translated(job, config_class) | QUIET
        with ExitStack() as stack:
            if job.devices > 1 and job.device == "cpu":
                options["ddp_backend"] = "gloo"
            if options.pop("fsdp", None):
                shims.use_fsdp2(stack, job)
            if options.get("use_vllm"):
                options["vllm_mode"] = "server"
                shims.sync_without_nccl(stack, job)
            self.run(job, config_class, options)

    def run(self, job: Job, config_class: Any, options: dict[str, Any]) -> None:
        try:
            trainer = self.trainer_classes[job.algorithm](
                model=job.model_path if job.by_name else self.load_model(job),
                reward_funcs=list(job.reward_funcs),  # It replaces a folder with its model.
                args=config_class(output_dir=job.output_dir, use_cpu=self.use_cpu and job.device == "cpu", **options),
                train_dataset=Dataset.from_list(job.rows) if isinstance(job.rows, list) else job.rows,
                processing_class=None if job.by_name else job.load_tokenizer(),
                **optional_arguments(job),
            )
        except NotImplementedError as refusal:
            if not str(refusal):  # An abstract method, and not an option that is refused
                raise
            raise Unsupported(str(refusal)) from refusal
        if job.sampler and job.has_sampler_log_probs:
            attach_vllm(trainer, RecordedVllm(job))
        elif job.sampler:
            trainer.model.generate = playing(job.sampler)
        trainer.add_callback(self.reporter_class(job, trainer))
        try:
            trainer.train(resume_from_checkpoint=job.resume or None)
        except ValueError as error:
            loss_type = job.options.get("loss_type", "grpo")
            is_declared = loss_type == self.conformance["options"].get("loss_type")
            if loss_type in LOSS_TYPES_SINCE or is_declared or loss_type not in str(error):
                raise
            raise Unsupported(f"This release of TRL has no loss_type {loss_type!r}.") from error
        if job.saves:
            trainer.save_model()


class TrlOnXla(TrlSubject):
    """TRL moved to XLA as it is, to set its graph counts against."""

    device, use_cpu, replaced = "xla", False, {"accelerate's gather_object, which refuses XLA": "that of one process"}
    compiles_each_token = True

    def train(self, job: Job) -> None:
        with patch.object(sys.modules[trl.GRPOTrainer.__module__], "gather_object", lambda objects: objects):
            # PyTorch's activation checkpointing fails on XLA.
            super().train(replace(job, tuning=job.tuning | {"gradient_checkpointing": False}))

    def load_model(self, job: Job) -> Any:
        """Without the Hub's kernels, which transformers turns on by default and which refuse XLA."""
        model = job.load_model()
        for module in (each for each in model.modules() if isinstance(each, PreTrainedModel)):
            module.use_kernels = False
        return model

    def declines(self, run: Run) -> str:
        return "On XLA, TRL is run only on one device, with no server." if {"sharding", "vllm"} & run.needs else ""


@dataclass
class RecordedVllm:
    """In place of TRL's link to vLLM, which needs NCCL. It is the one way by which TRL takes a sampler's log-probs."""

    job: Any

    def sync_weights(self) -> None:
        """A recording has no weights."""

    def generate(self, prompts: list[list[int]], **_: Any) -> tuple[Any, ...]:
        drawn = self.job.sampler(prompts)
        completions = [up_to_stop(tokens, [EOS]) for tokens in drawn]
        log_probs = [raw.log_probs[: len(tokens)] for raw, tokens in zip(drawn, completions, strict=True)]
        return prompts, completions, [[[value] for value in row] for row in log_probs], None, None


def playing(sampler: Callable[..., list[list[int]]]) -> Callable[..., Any]:
    def generate(inputs: Any = None, generation_config: Any = None, **options: Any) -> Any:
        def setting(name: str) -> Any:
            return options.get(name, getattr(generation_config, name, None))

        ids_BL = options["input_ids"] if inputs is None else inputs
        mask_BL = options.get("attention_mask", torch.ones_like(ids_BL))
        ids_BL, mask_BL = (
            each.repeat_interleave(setting("num_return_sequences") or 1, 0) for each in (ids_BL, mask_BL)
        )
        prompts = [ids[mask.bool()].tolist() for ids, mask in zip(ids_BL, mask_BL, strict=True)]
        sequences = torch.cat([ids_BL, ids_BL.new_tensor(sampler(prompts))], dim=1)
        return GenerateDecoderOnlyOutput(sequences=sequences) if setting("return_dict_in_generate") else sequences

    return generate
