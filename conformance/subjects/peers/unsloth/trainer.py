"""TRL's GRPOTrainer as Unsloth rewrites it."""

from . import shims  # isort: skip

from dataclasses import replace
from functools import cached_property
from typing import Any

import trl

from scenarios.kinds import Run

from ....api.declaration import merged
from ....api.job import Job
from ....api.results import CannotRun
from ....api.settings import environment
from ...declarations import DEFAULTS as OF_TRL
from ...trl.recording import TrlReporter
from ...trl.trainer import TrlSubject
from ..base import untested
from ..conventions import UNSLOTH

LACKING = ("correction", "sharding", "vllm", "loading", "tools", "environments")
DEFAULTS = OF_TRL | {"weight_decay": 0.001, "warmup_steps": 0.1}


class Reporter(TrlReporter):
    def exact(self, logs: dict[str, Any]) -> dict[str, Any]:
        """Its `kl` is a mean over completions, where TRL's is over tokens."""
        return {name: value for name, value in super().exact(logs).items() if name != "kl"}


class Subject(TrlSubject):
    family, replaced, reporter_class = "unsloth", shims.REPLACED, Reporter

    def __init__(self, trainer_class: Any = None) -> None:
        self.trainer_class, self.caveat = trainer_class or trl.GRPOTrainer, untested("unsloth")
        self.trainer_classes = {"grpo": self.trainer_class}
        if not any(cls.__name__ == "UnslothGRPOTrainer" for cls in self.trainer_class.__mro__):
            raise CannotRun("Unsloth did not rewrite TRL's trainer, so this would check TRL. Is that release too new?")

    @cached_property
    def conformance(self) -> dict[str, Any]:
        of_trl = self.of_its_kind()
        supports = [name for name in of_trl["supports"] if name not in LACKING]
        return merged(of_trl | UNSLOTH | {"supports": supports, "defaults": DEFAULTS}, self.trainer_class)

    def load_model(self, job: Job) -> Any:
        return shims.as_its_model(job.load_model())

    def declines(self, run: Run) -> str:
        return "Unsloth refuses a temperature of 10 or more." if run.options["temperature"] >= 10 else ""

    def train(self, job: Job) -> None:
        batch = {"gradient_accumulation_steps": 1}  # Its default is 2, and a batch's shape is the scenario's.
        options = shims.OPTIMIZER | batch | job.options if job.at_defaults else spelt_out(job.options)
        with environment(shims.precision(job.options.get("bf16", False))):
            super().train(replace(job, options=job.options | options))


def spelt_out(options: dict[str, Any]) -> dict[str, Any]:
    """Unsloth gives some loss types their papers' other settings too, and says how to keep TRL's."""
    if options["loss_type"] == "dapo" and options.get("epsilon_high") is None:
        return {"epsilon_high": options["epsilon"]}
    return {"scale_rewards": None} if (options["loss_type"], options["scale_rewards"]) == ("dr_grpo", "group") else {}
