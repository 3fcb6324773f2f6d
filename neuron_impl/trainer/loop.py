"""The training loop: epochs and steps, with transformers' callbacks deciding when to log, evaluate and save."""

import math
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from transformers import DefaultFlowCallback, TrainerControl
from transformers.trainer_utils import TrainOutput

from grpo_runtime.checkpoint.manager import CheckpointManager

from ..options import NeuronOptions
from ..parallel.process_group import Ranks
from ..rollout.generate import Rollout, RolloutGenerator
from ..training.rollout_source import RolloutSource
from ..training.state import RunState
from ..training.step import Update, Updater
from .best_model import is_best_so_far
from .callbacks import Callbacks
from .checkpoint import load_weights
from .evaluation import EvalSet, evaluate
from .host_memory import freed_memory_kept
from .runner import TrainerHooks
from .warmup import Warmup


@dataclass
class TrainingLoop:
    config: NeuronOptions
    hooks: TrainerHooks
    run: RunState
    rollouts: RolloutSource
    updater: Updater
    callbacks: Callbacks
    checkpoints: CheckpointManager
    ranks: Ranks
    steps_per_epoch: int
    prompt_lengths: list[int]  # One for each bucket in use
    last_update: Update | None = None

    def train(self, resume_from_checkpoint: str | bool | None) -> TrainOutput:
        if resume_from_checkpoint is None and not self.run.progress.global_step:
            resume_from_checkpoint = self.config.resume_from_checkpoint
        self.ranks.barrier("train")
        if resume_from_checkpoint:
            self.hooks.load_checkpoint(resume_from_checkpoint)
        with (
            self.checkpoints.running(self.hooks.save_checkpoint, self.run.skips),
            self.ranks.together("the training loop"),
            self.serving(),
            freed_memory_kept() if self.updater.backend.device.type == "cpu" else nullcontext(),
        ):
            return self.run_epochs()

    def run_epochs(self) -> TrainOutput:
        progress, callbacks = self.run.progress, self.callbacks
        started, losses = time.perf_counter(), list[float]()
        if self.config.try_largest_first and len(self.prompt_lengths) > 1 and not self.last_update:
            Warmup.of(self.rollouts.generator, self.updater, self.run).try_bucket(self.prompt_lengths[-1])
        callbacks.notify("on_train_begin")
        if self.run.owes_evaluation and self.hooks.eval_dataset is not None:
            self.evaluate_step()
            if progress.global_step >= progress.max_steps and self.config.save_strategy != "no":
                self.hooks.save_checkpoint()  # No later one will hold the result.
        elif self.config.eval_on_start:
            self.hooks.evaluate()
        while progress.global_step < progress.max_steps and not callbacks.agreed().should_training_stop:
            callbacks.notify("on_epoch_begin")
            while True:
                losses += filter(math.isfinite, [self.step()["loss"]])
                self.checkpoints.stop_if_signalled()
                control = callbacks.agreed()
                epoch_over = progress.global_step % self.steps_per_epoch == 0 or control.should_epoch_stop
                if epoch_over or control.should_training_stop:
                    break
            callbacks.notify("on_epoch_end")
            self.log_evaluate_save()

        self.run.owes_evaluation = False  # A callback may have called it off.
        self.log_means()
        if self.config.load_best_model_at_end:
            self.load_best()
        runtime, loss = time.perf_counter() - started, sum(losses) / max(len(losses), 1)
        metrics = {"train_runtime": runtime, "train_steps_per_second": len(losses) / runtime, "train_loss": loss}
        self.hooks.log(metrics)
        callbacks.notify("on_train_end")
        return TrainOutput(progress.global_step, loss, metrics)

    def step(self) -> dict[str, float]:
        run, callbacks = self.run, self.callbacks
        callbacks.notify("on_step_begin")
        self.config.check_values()  # A callback may have changed them.
        started = time.perf_counter()

        def before_step() -> None:
            callbacks.notify("on_pre_optimizer_step")
            self.checkpoints.is_updating, self.checkpoints.restored_step = True, None

        def next_rollout() -> Rollout:
            rollout = self.rollouts()
            self.checkpoints.stop_if_job_signalled()
            return rollout

        with self.checkpoints.stepping(run.rewinder(), self.rollouts.generator.rewards.rewinder()):
            self.last_update = update = self.updater.update(run, next_rollout, before_step)
            callbacks.notify("on_optimizer_step")
            run.schedule.step()
            run.unlogged.add(update.metrics | {"step_time": time.perf_counter() - started})
            run.progress.global_step += 1
            run.progress.epoch = run.progress.global_step / self.steps_per_epoch
            run.owes_evaluation = self.is_evaluation_scheduled()  # Here, where a signal has to wait
        callbacks.notify("on_step_end")
        callbacks.control.should_save |= self.checkpoints.is_due()
        self.log_evaluate_save()
        return update.metrics

    def is_evaluation_scheduled(self) -> bool:
        """By `eval_strategy`, at the end of the latest step or of an epoch that ends with it."""
        flow, progress = DefaultFlowCallback(), self.run.progress
        control = flow.on_step_end(self.config, progress, TrainerControl())
        if control.should_training_stop or progress.global_step % self.steps_per_epoch == 0:
            control = flow.on_epoch_end(self.config, progress, control)
        return control.should_evaluate

    def evaluate_step(self) -> None:
        """If a signal or an error cuts it short, it is still owed when the run goes on."""
        self.run.owes_evaluation = True
        metrics = self.hooks.evaluate()
        self.run.owes_evaluation = False
        if is_best_so_far(metrics, self.run.progress, self.config):
            self.callbacks.control.should_save |= (
                self.config.load_best_model_at_end or self.config.save_strategy == "best"
            )

    def load_best(self) -> None:
        if (folder := self.checkpoints.best()) and folder.exists():
            if self.checkpoints.folder() not in self.checkpoints.written:
                self.hooks.save_checkpoint()  # The last step's weights would be lost.
            load_weights(folder, self.updater)
            self.checkpoints.restored_step = self.run.progress.best_global_step
        elif folder:
            warnings.warn(f"The best model is not loaded, as {folder} is not there.", stacklevel=1)

    def log_evaluate_save(self) -> None:
        if self.callbacks.agreed().should_log:
            self.log_means()
        if self.callbacks.agreed().should_evaluate:
            self.evaluate_step()
        if self.callbacks.agreed().should_save:
            self.hooks.save_checkpoint()

    def log_means(self) -> None:
        if means := self.run.unlogged.take():
            self.hooks.log(means)

    def latest_metrics(self) -> dict[str, float]:
        return self.rollouts.latest_metrics | (self.last_update.metrics if self.last_update else {})

    def evaluate(self, eval_set: EvalSet, generator: RolloutGenerator) -> dict[str, float]:
        return evaluate(eval_set.dataset, generator, self.updater, self.run, self.checkpoints.stop_if_signalled)

    @contextmanager
    def serving(self) -> Iterator[None]:
        """If the vLLM server fails for good, the steps that were taken are saved."""
        server = self.run.server
        if not server or server.users:
            yield
            return
        with server.in_use(), self.checkpoints.saving_if_vllm_fails(self.hooks.save_checkpoint):
            yield

    def save_checkpoint(self) -> Path:
        if self.checkpoints.restored_step:  # The weights no longer go with the optimizer's state.
            return self.checkpoints.folder()
        best = self.checkpoints.best()
        self.run.progress.best_model_checkpoint = best and str(best)
        folder = self.checkpoints.save()
        self.callbacks.notify("on_save")
        return folder

    def write(self, work: Callable[[], object]) -> None:
        work()
