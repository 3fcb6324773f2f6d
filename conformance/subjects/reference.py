"""The reference, or a fork of it, as a subject: its core `Trainer`, or the `GRPOTrainer` that wraps that."""

import inspect
import sys
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ..api.declaration import EXTRAS, merged
from ..api.job import Job, Unsupported
from ..oracle.load import FOLDER
from ..oracle.recording import recording
from .arguments import inputs_for, optional_arguments
from .declarations import DEFAULTS

IN_THE_CORE = (
    "env_mask",
    "correction",
    "text",
    "default_attention",
    "linear_attention",
    "experts",
    "peft",
    "loading",
    "frozen_layers",
    "epochs",
)
IN_THE_EXTRAS = (*EXTRAS, "parsing", "reward_kinds", "reward_model", "tools", "environments")
# A gradient that is not finite is a fault to report, and not a step to skip.
STRICT = {"max_skipped_steps": 0, "save_strategy": "no"}


@dataclass
class ReferenceSubject:
    trainer_class: Any
    has_our_client = True

    @property
    def is_core(self) -> bool:
        return not hasattr(self.trainer_class, "load_checkpoint")

    @property
    def conformance(self) -> dict[str, Any]:
        algorithms = self.algorithms()
        features = [*IN_THE_CORE, *(() if self.is_core else IN_THE_EXTRAS)]
        supports = [*algorithms, *(each for each in features if each in (*EXTRAS, *inputs_for(self.trainer_class)))]
        takes = {option.name for _, config in algorithms.values() for option in fields(config)}
        # A fork or a subclass may have defaults of its own.
        is_stock = Path(inspect.getfile(self.trainer_class)).is_relative_to(FOLDER)
        defaults = DEFAULTS if is_stock else None
        return merged({"supports": supports, "takes": takes, "defaults": defaults}, self.trainer_class)

    def algorithms(self) -> dict[str, tuple[Any, Any]]:
        """The trainer and the config of each. A package's trainer brings its RLOO along, and a subclass does not."""
        trainer = self.trainer_class
        if self.is_core:
            core = [cls for cls in trainer.__mro__ if "micro_batch_rows" in vars(cls)][-1]
            configs = sys.modules[core.__module__]
            grpo = {"grpo": (trainer, getattr(trainer, "config_class", configs.Config))}
            return grpo | ({"rloo": (trainer, configs.RLOOConfig)} if trainer is core else {})
        if any(cls.__name__ == "RLOOTrainer" for cls in trainer.__mro__):
            return {"rloo": (trainer, trainer.config_class)}
        package: Any = sys.modules.get(trainer.__module__.rpartition(".")[0].removesuffix(".extras"))
        grpo = {"grpo": (trainer, trainer.config_class)}
        if getattr(package, "GRPOTrainer", None) is trainer and hasattr(package, "RLOOTrainer"):
            return grpo | {"rloo": (package.RLOOTrainer, package.RLOOTrainer.config_class)}
        return grpo

    def train(self, job: Job) -> None:
        trainer = self.build(job)
        if job.resume:
            trainer.load_checkpoint(job.output_dir)

        def report(log: dict[str, float]) -> None:
            self.finish_step()
            trainer.report_step(log)

        if job.stop_after:
            trainer.state.max_steps = job.stop_after
        trainer.train(report)
        if job.stop_after:
            trainer.save_checkpoint(job.output_dir)
        if job.saves:
            trainer.save_model()

    def build(self, job: Job) -> Any:
        trainer_class, config_class = self.algorithms()[job.algorithm]
        if lacking := sorted(set(job.options) - {option.name for option in fields(config_class)}):
            raise Unsupported(f"{config_class.__name__} has no option {', '.join(lacking)}.")
        options = job.options if self.is_core else {"output_dir": job.output_dir} | STRICT | job.options
        try:
            config = config_class(use_cpu=job.device == "cpu", **options)
        except ValueError as refusal:
            raise Unsupported(str(refusal)) from refusal
        source = optional_arguments(job) | ({} if job.rollout_func else {"sampler": job.sampler})
        model, tokenizer = (job.model_path, None) if job.by_name else (self.load_model(job), job.load_tokenizer())
        trainer = recording(trainer_class)(
            model, job.reward_funcs, config, job.rows, processing_class=tokenizer, **source
        )
        trainer.job = job
        if job.peft_config:
            job.report_start(trainer.model)
        return trainer

    def load_model(self, job: Job) -> Any:
        return job.load_model()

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
