"""transformers' callbacks: calling them, and the two that this trainer adds for progress and for compiles."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from tqdm.auto import tqdm
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState
from transformers.trainer_callback import CallbackHandler

from grpo_runtime.monitor.progress import Progress

from ..options import NeuronOptions
from ..parallel.process_group import Ranks

PROGRAMS = {
    "Decoder.prefill": "the pass over the prompts",
    "Decoder.cached_step": "a step of sampling",
    "Decoder.plain_step": "a step of sampling",
    "SlotPrograms.prefill": "the pass over the prompts",
    "SlotPrograms.store": "storing a prompt",
    "SlotPrograms.empty": "making the KV cache",
    "SlotPrograms.admit": "starting a completion",
    "SlotPrograms.step": "a step of sampling",
    "TurnPrograms.step": "a step of sampling",
    "TurnPrograms.read": "the pass over a tool's answer",
    "Learner.routed": "the routers' pass",
    "Learner.scored": "scoring",
    "Learner.with_gradient_added": "the gradient",
    "StaticOptimizer.updated": "the optimizer's step",
    "StaticOptimizer.layer_updated": "the optimizer's step for a layer",
}


@dataclass
class Callbacks:
    handler: CallbackHandler
    config: NeuronOptions
    progress: TrainerState
    ranks: Ranks
    control: TrainerControl = field(default_factory=TrainerControl)

    def notify(self, event: str, *details: Any) -> None:
        self.control = getattr(self.handler, event)(self.config, self.progress, self.control, *details)

    def agreed(self) -> TrainerControl:
        """What any rank has asked for. A callback may decide by its clock, or run on rank 0 alone."""
        decisions = self.ranks.all_gather(vars(self.control))
        vars(self.control).update({name: any(each[name] for each in decisions) for name in vars(self.control)})
        return self.control


class RewardProgress(ProgressCallback):
    """Of transformers' class, so that a script which removes that removes this."""

    progress: Progress | None = None

    def __init__(self, latest: Callable[[], dict[str, float]]) -> None:
        super().__init__()
        self.latest = latest

    def on_train_begin(self, args: NeuronOptions, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.progress = Progress(state) if state.is_world_process_zero else None

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self.progress:
            self.progress.step(self.latest())

    def on_log(self, *_: Any, **__: Any) -> None:
        """The bar has the metrics that matter most, and the log has all."""

    def on_evaluate(
        self, args: NeuronOptions, state: TrainerState, control: TrainerControl, metrics: dict[str, float], **_: Any
    ) -> None:
        shown = [f"{name} {value:.3g}" for name, value in metrics.items() if name.endswith("_reward") or "@" in name]
        if state.is_world_process_zero:
            tqdm.write("  ".join([f"step {state.global_step}", *shown]))

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self.progress:
            self.progress.close()


class CompileNotices(TrainerCallback):
    """A compile is expected in the first step and in the first evaluation. In any later step it is warned of."""

    def __init__(self, verbose: bool) -> None:
        self.verbose, self.is_warm, self.step = verbose, False, 0

    def on_step_begin(self, args: NeuronOptions, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.step = state.global_step + 1

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.is_warm, self.step = True, 0

    def __call__(self, program: str, cause: str) -> None:
        what = PROGRAMS.get(program, program)
        if self.is_warm and self.step and cause:
            warnings.warn(f"Step {self.step} compiles {what} again: {cause}.", stacklevel=1)
        elif self.verbose:
            tqdm.write(f"Compiling {what}...", sys.stderr)
