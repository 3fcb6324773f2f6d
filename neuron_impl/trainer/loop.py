"""The trainer: the loop, evaluation and saving, with the callbacks of transformers."""

import math
import os
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from transformers import (
    TrainerControl,
)
from transformers.trainer_utils import TrainOutput

from grpo_runtime.checkpoint.folders import find_checkpoint

from ..backends import extracts_graphs_only
from ..config import NeuronGRPOConfig, NeuronRLOOConfig
from ..parallel.process_group import on_every_rank
from ..rollout.generate import RolloutMaker
from ..support import refuse_arguments
from .build import Assembly
from .checkpoint import load_run, save_run
from .evaluation import batch_of, evaluate
from .vllm import with_the_server
from .warmup import Rehearsal


class NeuronGRPOTrainer(Assembly):
    """Takes the arguments of `trl.GRPOTrainer`, and a `sampler` to use in place of the model's own."""

    config_base: Any = NeuronGRPOConfig

    def train(self, resume_from_checkpoint: str | bool | None = None) -> TrainOutput:
        """Train up to the planned last step. After an early stop or an error, a second call goes on from there."""
        if extracts_graphs_only():
            return self.walk()
        if resume_from_checkpoint is None and not self.state.global_step:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        self.ranks.wait("train")
        if resume_from_checkpoint:
            self.load_checkpoint(resume_from_checkpoint)
        with self.checkpoints.running(self.save_checkpoint, self.run.skips):
            return self.take_steps()

    @on_every_rank
    def walk(self) -> TrainOutput:
        """For `neuron_parallel_compile`: meet every graph of the run, on made-up rollouts."""
        rehearsal = self.rehearsal(self.roll_out)
        rehearsal.walk_training(self.prompt_lengths)
        rehearsal.walk_saving()
        if self.eval_dataset is not None:
            self.evaluate()
        return TrainOutput(0, 0.0, {})

    def rehearsal(self, roll_out: RolloutMaker) -> Rehearsal:
        return Rehearsal(self.updater, self.run, None if self.rollout_func else roll_out.sampler, roll_out.group_size)

    @on_every_rank
    @with_the_server
    def take_steps(self) -> TrainOutput:
        state, started, losses = self.state, time.perf_counter(), list[float]()
        if self.args.try_largest_first and len(self.prompt_lengths) > 1 and not self.last_update:
            self.rehearsal(self.roll_out).try_bucket(self.prompt_lengths[-1])
        self.notify("on_train_begin")
        if self.args.eval_on_start:
            self.evaluate()
        while state.global_step < state.max_steps and not self.agreed().should_training_stop:
            self.notify("on_epoch_begin")
            while True:
                losses += filter(math.isfinite, [self.step()["loss"]])
                self.checkpoints.stop_if_signalled()
                control = self.agreed()
                epoch_over = state.global_step % self.steps_per_epoch == 0 or control.should_epoch_stop
                if epoch_over or control.should_training_stop:
                    break
            self.notify("on_epoch_end")
            self.act_on_control()

        self.log_means()
        runtime, loss = time.perf_counter() - started, sum(losses) / max(len(losses), 1)
        metrics = {"train_runtime": runtime, "train_steps_per_second": len(losses) / runtime, "train_loss": loss}
        self.log(metrics)
        self.notify("on_train_end")
        return TrainOutput(state.global_step, loss, metrics)

    def step(self) -> dict[str, float]:
        self.notify("on_step_begin")
        self.args.check_values()  # A callback may have changed them.
        started = time.perf_counter()

        def before_step() -> None:
            self.notify("on_pre_optimizer_step")
            self.checkpoints.is_updating = True

        with self.checkpoints.stepping(self.run.rewinder()):
            self.last_update = update = self.updater.update(self.run, self.next_rollout, before_step)
            self.notify("on_optimizer_step")
            self.lr_scheduler.step()
            self.run.unlogged.add(update.metrics | {"step_time": time.perf_counter() - started})
            self.state.global_step += 1
            self.state.epoch = self.state.global_step / self.steps_per_epoch
        self.notify("on_step_end")
        self.control.should_save |= self.checkpoints.is_due()
        self.act_on_control()
        return update.metrics

    def agreed(self) -> TrainerControl:
        """A callback may decide on one rank alone, by its clock or because it only runs on the first."""
        decisions = self.ranks.all_gather(vars(self.control))
        vars(self.control).update({name: any(each[name] for each in decisions) for name in vars(self.control)})
        return self.control

    def act_on_control(self) -> None:
        if self.agreed().should_log:
            self.log_means()
        if self.agreed().should_evaluate:
            self.evaluate()
        if self.agreed().should_save:
            self.save_checkpoint()

    @on_every_rank
    def save_checkpoint(self) -> Path:
        if extracts_graphs_only():
            return self.checkpoints.folder()
        folder = self.checkpoints.save()
        self.notify("on_save")
        return folder

    @on_every_rank
    @with_the_server
    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Sample and score every prompt of a dataset, or of each dataset in a dict. Changes nothing in the run."""
        refuse_arguments(ignore_keys=ignore_keys)
        (prompts, group_size), metrics = batch_of(self.args), dict[str, float]()
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        for prefix, (dataset, lengths) in self.evaluation_sets(chosen, metric_key_prefix).items():
            roll_out = self.rollout_maker(dataset, prompts, group_size)
            if extracts_graphs_only():
                for size in sorted({min(prompts, len(dataset)), len(dataset) % prompts} - {0}):
                    self.rehearsal(roll_out).walk_evaluation(lengths, size)
                continue
            found = evaluate(dataset, roll_out, self.updater, self.run)
            metrics |= {f"{prefix}_{name}": value for name, value in found.items()}
        self.log(metrics)
        self.notify("on_evaluate", metrics)
        return metrics

    def log_means(self) -> None:
        if means := self.run.unlogged.take():
            self.log(means)

    def log(self, logs: dict[str, float]) -> None:
        logs = logs | {"epoch": self.state.epoch or 0}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        scored, self.rewards.scored = self.rewards.scored, []
        self.checkpoints.run_log.add(self.state.log_history[-1], scored)
        self.notify("on_log", logs)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Save the model, or its adapter alone, with the tokenizer. If its weights are split, call it on every rank."""
        if extracts_graphs_only():
            return
        folder = Path(output_dir or self.args.output_dir)
        with self.ranks.together("save_model") if self.topology.splits_weights else nullcontext():
            if self.ranks.is_rank_zero:
                folder.mkdir(parents=True, exist_ok=True)  # Given a file, transformers would only log an error.
                self.processing_class.save_pretrained(folder)
            self.model.save_pretrained(folder)

    @on_every_rank
    def load_checkpoint(self, folder: str | Path | bool) -> None:
        """True stands for the newest in `output_dir` that is whole."""
        found = find_checkpoint(folder, self.args.output_dir)
        load_run(found, self.run, self.updater)
        self.checkpoints.resumed_from(found)

    def save_with_state(self, folder: Path) -> None:
        self.save_model(folder)
        self.ranks.first(lambda: self.state.save_to_json(folder / "trainer_state.json"))
        if not self.args.save_only_model:
            save_run(folder, self.run, self.updater)


class NeuronRLOOTrainer(NeuronGRPOTrainer):
    """Takes the arguments of `trl.RLOOTrainer`, which are the first eleven of `trl.GRPOTrainer`."""

    config_base = NeuronRLOOConfig
