"""Reporting from any trainer that runs the callbacks of transformers."""

from collections.abc import Callable
from typing import Any

from transformers import TrainerCallback

from ..api.job import Job, TrainedSample
from ..api.tensors import copies, moments_of

# Log every step, and leave nothing else behind.
QUIET: dict[str, Any] = {"logging_steps": 1, "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
Seen = Callable[[Any, Any], Any]  # From a weight, and it or its gradient, to what the suite is to read


class Reporter(TrainerCallback):
    def __init__(
        self, job: Job, take_samples: Callable[[], list[TrainedSample]], seen: Seen = lambda _, tensor: tensor
    ) -> None:
        self.job, self.take_samples, self.seen = job, take_samples, seen
        self.gradients: Any = None

    def on_train_begin(self, *_: Any, model: Any, **__: Any) -> None:
        if self.job.peft_config:
            self.job.report_start({name: self.seen(weight, weight) for name, weight in model.named_parameters()})

    def on_pre_optimizer_step(self, *_: Any, model: Any, **__: Any) -> None:
        if self.job.inspecting:
            self.gradients = copies({name: self.seen(weight, weight.grad) for name, weight in model.named_parameters()})

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self.job.stop_after:
            control.should_save = control.should_training_stop = True

    def on_log(self, *_: Any, model: Any, logs: dict[str, Any], optimizer: Any, **__: Any) -> None:
        if "loss" in logs:
            samples = self.take_samples() if self.job.inspecting else None
            weights = {name: self.seen(weight, weight) for name, weight in model.named_parameters()}
            self.job.report(weights, self.exact(logs), self.gradients, samples, self.moments(model, optimizer))
        elif "eval_reward" in logs or "eval_runtime" in logs:  # There is no reward if no completion was scored.
            self.job.report_evaluation(logs)

    def exact(self, logs: dict[str, Any]) -> dict[str, Any]:
        return logs

    def moments(self, model: Any, optimizer: Any) -> Any:
        return moments_of(optimizer)
