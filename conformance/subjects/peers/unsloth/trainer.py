"""TRL's GRPOTrainer as Unsloth rewrites it."""

from . import shims  # isort: skip

from dataclasses import replace
from functools import cached_property
from typing import Any

import trl

from ....api.declaration import merged
from ....api.job import Job
from ....api.results import CannotRun
from ....api.settings import environment
from ...trl.trainer import TrlSubject
from ..base import untested

CONVENTIONS = {"kl_log_ratio_clamp": 20.0, "kl_clamp": 10.0, "kl_clamp_after_ratio": True}
CONVENTIONS |= {"reference_without_adapter": True}
LACKING = ("correction", "sharding", "vllm", "loading")
DEFAULTS = {"loss_type": "dapo"}


class Subject(TrlSubject):
    family, replaced = "unsloth", shims.REPLACED

    def __init__(self, trainer_class: Any = None) -> None:
        self.trainer_class, self.caveat = trainer_class or trl.GRPOTrainer, untested("unsloth")
        self.trainer_classes = {"grpo": self.trainer_class}
        if not any(cls.__name__ == "UnslothGRPOTrainer" for cls in self.trainer_class.__mro__):
            raise CannotRun("Unsloth did not rewrite TRL's trainer, so this would check TRL. Is that release too new?")

    @cached_property
    def conformance(self) -> dict[str, Any]:
        of_trl = self.of_its_kind()
        supports = [name for name in of_trl["supports"] if name not in LACKING]
        return merged(of_trl | CONVENTIONS | {"supports": supports, "defaults": DEFAULTS}, self.trainer_class)

    def load_model(self, job: Job) -> Any:
        return shims.as_its_model(job.load_model())

    def train(self, job: Job) -> None:
        with environment(shims.precision(job.options.get("bf16", False))):
            super().train(job if job.at_defaults else replace(job, options=job.options | spelt_out(job.options)))


def spelt_out(options: dict[str, Any]) -> dict[str, Any]:
    """Unsloth gives some loss types their papers' other settings too, and says how to keep TRL's."""
    if options["loss_type"] == "dapo" and options.get("epsilon_high") is None:
        return {"epsilon_high": options["epsilon"]}
    return {"scale_rewards": None} if (options["loss_type"], options["scale_rewards"]) == ("dr_grpo", "group") else {}
