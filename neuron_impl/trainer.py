"""The trainer: it builds the parts, and runs the loop and the callbacks of transformers."""

import math
import os
import time
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import (
    DefaultFlowCallback,
    PrinterCallback,
    TrainerControl,
    TrainerState,
    get_scheduler,
    set_seed,
)
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler
from transformers.trainer_utils import TrainOutput

from reference.data import check_dataset, check_training_set, first_row, is_stream
from reference.keeping import Keeper, find_checkpoint
from reference.launch import launched_in_bf16
from reference.rewards import RewardFunc, RewardFunctions
from reference.serving import FirstRank
from reference.storage import identity_of

from .backends import extracts_graphs_only, open_backend
from .config import NeuronGRPOConfig, NeuronRLOOConfig
from .decoding import Decoder
from .drawing import Drawer
from .entropy import EntropyControl
from .evaluation import batch_of, evaluate
from .learner import Learner
from .model import load_model, load_tokenizer
from .names import own_name, own_names
from .notices import CompileNotices, RewardProgress
from .optimizer import StaticOptimizer
from .planner import RowPlanner
from .policy import Policy
from .probe import check_static, one_layer_of_weights, probe
from .prompts import PromptEncoder, PromptOrder, StreamOrder, find_stop_ids
from .rehearsal import Rehearsal
from .resuming import load_run, save_run
from .rollout import RolloutMaker
from .sampler import LocalSampler, Sampler, share_runs
from .saving import save_through_host
from .script_support import ScriptSupport
from .serving import OverlappingSampler, ServedPolicy, with_the_server
from .sharding import open_placement
from .sharding.ranks import Ranks, on_every_rank
from .sharding.zero1 import Zero1Optimizer
from .state import RunState
from .support import check_launch, refuse_arguments
from .topology import Topology, topology_of
from .updates import Update, Updater

ROWS_OF_A_STREAM = 1000  # Read ahead, to find its buckets


class NeuronGRPOTrainer(ScriptSupport):
    """Takes the arguments of `trl.GRPOTrainer`, and a `sampler` to use in place of the model's own."""

    config_base: Any = NeuronGRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: RewardFunc | list[RewardFunc] | None = None,
        args: NeuronGRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Any = None,
        rollout_func: Callable[[list[Any], "NeuronGRPOTrainer"], dict[str, Any]] | None = None,
        environment_factory: Any = None,
        *,
        sampler: Sampler | None = None,
    ) -> None:
        refuse_arguments(
            optimizers=optimizers,
            quantization_config=quantization_config,
            tools=tools,
            environment_factory=environment_factory,
        )
        self.args = args = self.config_base() if args is None else args
        check_launch(type(self), args, eval_dataset, sampler, rollout_func)
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self.rollout_func, self.sampler = rollout_func, sampler
        self.rewards = RewardFunctions(reward_funcs, args, reward_processing_classes)
        prompts_per_rollout = args.generation_batch_size // args.num_generations
        check_training_set(train_dataset, prompts_per_rollout, args.max_steps)
        order_class = StreamOrder if is_stream(train_dataset) else PromptOrder
        self.order = order_class(train_dataset, prompts_per_rollout, args.shuffle_dataset, args.seed)
        self.topology = topology_of(args)
        if (args.fsdp or args.zero1) and self.topology == Topology():
            warnings.warn(
                "fsdp and zero1 have no effect on one device. Start several processes, or on XLA set spmd_devices.",
                stacklevel=2,
            )
        self.backend = open_backend(args.backend, args.use_cpu, self.topology, args.compiler)
        self.ranks = Ranks(self.topology, args.ddp_timeout)
        with self.ranks.together("the trainer's constructor"):
            reference_weights = self.build_policy(model, peft_config, processing_class)
            self.roll_out = self.rollout_maker(train_dataset, prompts_per_rollout, args.num_generations)
            self.roll_out.upcoming = self.rows_to_sample_ahead
            self.build_run(reference_weights, callbacks or [])

    def build_policy(self, model: Any, peft_config: Any, tokenizer: Any) -> list[Tensor]:
        """Gives the weights of the reference policy."""
        args, splits_weights = self.args, self.topology.splits_weights
        set_seed(args.seed)
        self.model, casts = load_model(model, peft_config, args, splits_weights)
        own_names(self.model, self.own_name)  # An error now, and not when the run is to be saved
        self.processing_class = load_tokenizer(tokenizer, self.model, args.trust_remote_code)
        bf16 = (launched_in_bf16() or self.backend.hardware != "CPU") if args.bf16 is None else args.bf16
        with one_layer_of_weights(self.model) if splits_weights else nullcontext():
            self.facts = self.ranks.first(lambda: probe(self.model, 2 if bf16 else next(iter(casts.values())).itemsize))
        if not self.facts.packed:
            warnings.warn(
                f"This model is trained unpacked and sampled without a cache ({self.facts.reason}).", stacklevel=3
            )
        self.encoder = PromptEncoder(self.processing_class, args, self.facts)
        dataset = self.train_dataset
        ahead = islice(dataset, ROWS_OF_A_STREAM) if extracts_graphs_only() else [first_row(dataset)]
        self.prompt_lengths = self.encoder.check(ahead if is_stream(dataset) else dataset, "train_dataset")
        if self.eval_dataset is not None:
            self.evaluation_sets(self.eval_dataset, "eval")

        self.identity = identity_of(self.model, dataset)
        self.placement = open_placement(self.ranks, self.backend, self.own_name)
        if isinstance(model, torch.nn.Module):  # One that the trainer has loaded is seeded, and need not be read.
            self.placement.agree_on(self.model)
        per_row = self.topology.data_size // self.ranks.shares  # The devices that hold a row between them
        chunk = args.logit_chunk_tokens * per_row
        policy = Policy(self.model, self.backend, self.facts.packed, bf16, chunk, self.placement)
        reference_weights = self.placement.place(self.model, casts, keep_copy=args.beta > 0)
        save_through_host(self.model, self.placement, self.own_name)
        check_static(policy)
        if args.activation_offloading and policy.recomputes_for_offload:
            warnings.warn(
                f"activation_offloading: with backend={self.backend.name!r}, activations are recomputed and not moved "
                "to the host, as a copy there would cut the graph.",
                stacklevel=3,
            )
        self.decoder = Decoder(policy)
        planner = RowPlanner.for_run(args, self.facts, per_row, self.backend.hardware == "CPU")
        self.updater = Updater(args, Learner(policy, args), planner)
        self.server = None
        if args.use_vllm:
            first = FirstRank(self.ranks.is_first, self.ranks.from_all)
            stop_ids = self.stop_ids_for(dataset)
            self.server = OverlappingSampler(ServedPolicy(self.updater), first, args, self.processing_class, stop_ids)
        return reference_weights

    def build_run(self, reference_weights: list[Tensor], callbacks: list[Any]) -> None:
        args = self.args
        progress = self.planned_progress()
        self.optimizer = (Zero1Optimizer if self.topology.zero1 else StaticOptimizer)(self.placement, args)
        warmup = args.get_warmup_steps(progress.max_steps)
        self.lr_scheduler = get_scheduler(
            args.lr_scheduler_type, self.optimizer, warmup, progress.max_steps, args.lr_scheduler_kwargs
        )
        entropy = EntropyControl(args.entropy_coef)
        self.run = RunState(progress, self.optimizer, self.lr_scheduler, reference_weights, entropy, server=self.server)
        self.run.identity = self.identity
        self.last_update: Update | None = None
        self.next_rollout, ranks = Drawer(args, self.order, self.roll_out, self.run), self.ranks
        self.keeper = Keeper(
            args, progress, self.save_with_state, ranks.first, ranks.from_all, ranks.is_first, ranks.count == 1
        )
        self.backend.on_compile = notices = CompileNotices(speaks=ranks.is_first and not args.disable_tqdm)

        reporters = [] if extracts_graphs_only() else get_reporting_integration_callbacks(args.report_to)
        printer = PrinterCallback if args.disable_tqdm else RewardProgress(self.latest_metrics)
        self.callback_handler = CallbackHandler(
            [DefaultFlowCallback, notices, *reporters, *callbacks, printer],
            *(self.model, self.processing_class, self.optimizer, self.lr_scheduler),
        )
        self.add_callback = self.callback_handler.add_callback
        self.pop_callback = self.callback_handler.pop_callback
        self.remove_callback = self.callback_handler.remove_callback
        self.control = TrainerControl()
        self.notify("on_init_end")

    @property
    def state(self) -> TrainerState:
        return self.run.progress

    def latest_metrics(self) -> dict[str, float]:
        return self.next_rollout.latest_metrics | (self.last_update.metrics if self.last_update else {})

    @property
    def steps_per_epoch(self) -> int:
        if isinstance(self.order, StreamOrder):
            return self.args.max_steps
        micro_batches = self.order.per_epoch * self.args.steps_per_generation * self.args.num_iterations
        return math.ceil(micro_batches / self.args.gradient_accumulation_steps)

    def planned_progress(self) -> TrainerState:
        args = self.args
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * self.steps_per_epoch)
        epochs = math.ceil(steps / self.steps_per_epoch)
        progress = TrainerState(max_steps=steps, num_train_epochs=epochs, train_batch_size=args.train_batch_size)
        progress.is_world_process_zero = self.is_world_process_zero()
        progress.is_local_process_zero = self.is_local_process_zero()
        progress.compute_steps(args, steps)
        return progress

    def stop_ids_for(self, dataset: Any) -> frozenset[int]:
        return find_stop_ids(self.model, self.processing_class, chat=not isinstance(first_row(dataset)["prompt"], str))

    def rows_to_sample_ahead(self, rollout: int) -> list[dict[str, Any]] | None:
        args = self.args
        first_micro_batch = rollout * args.steps_per_generation * args.num_iterations
        is_needed = first_micro_batch < self.state.max_steps * args.gradient_accumulation_steps
        return self.order.rows(rollout) if args.vllm_overlap and is_needed else None

    def rollout_maker(self, dataset: Any, prompts: int, group_size: int) -> RolloutMaker:
        stop_ids = self.stop_ids_for(dataset)
        runs = share_runs(prompts * group_size, group_size, self.ranks.shares)
        sampler = self.sampler or LocalSampler(self.decoder, self.facts, self.args, stop_ids, *runs)
        delegate = self.rollout_func
        rollout_func = (lambda prompts: delegate(prompts, self)) if delegate else None
        return RolloutMaker(
            self.args,
            self.encoder,
            self.rewards,
            stop_ids,
            group_size,
            sampler,
            rollout_func,
            self.placement,
            self.server,
        )

    def train(self, resume_from_checkpoint: str | bool | None = None) -> TrainOutput:
        """Train up to the planned last step. After an early stop or an error, a second call goes on from there."""
        if extracts_graphs_only():
            return self.walk()
        if resume_from_checkpoint is None and not self.state.global_step:
            resume_from_checkpoint = self.args.resume_from_checkpoint
        self.ranks.wait("train")
        if resume_from_checkpoint:
            self.load_checkpoint(resume_from_checkpoint)
        with self.keeper.running(self.save_checkpoint, self.run.skips):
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
                self.keeper.stop_if_signalled()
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
            self.keeper.is_changing = True

        with self.keeper.stepping(self.run.rewinder()):
            self.last_update = update = self.updater.update(self.run, self.next_rollout, before_step)
            self.notify("on_optimizer_step")
            self.lr_scheduler.step()
            self.run.unlogged.add(update.metrics | {"step_time": time.perf_counter() - started})
            self.state.global_step += 1
            self.state.epoch = self.state.global_step / self.steps_per_epoch
        self.notify("on_step_end")
        self.control.should_save |= self.keeper.is_due()
        self.act_on_control()
        return update.metrics

    def agreed(self) -> TrainerControl:
        """A callback may decide on one rank alone, by its clock or because it only runs on the first."""
        decisions = self.ranks.from_all(vars(self.control))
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
            return self.keeper.folder()
        folder = self.keeper.save()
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

    def evaluation_sets(self, given: Any, prefix: str) -> dict[str, tuple[Any, list[int]]]:
        """Each with the lengths that stand for its buckets."""
        sets = (
            {f"{prefix}_{name}": data for name, data in given.items()} if isinstance(given, dict) else {prefix: given}
        )
        for dataset in sets.values():
            check_dataset(dataset, 1, "eval_dataset")
        return {name: (dataset, self.encoder.check(dataset, "eval_dataset")) for name, dataset in sets.items()}

    def log_means(self) -> None:
        if means := self.run.unlogged.take():
            self.log(means)

    def log(self, logs: dict[str, float]) -> None:
        logs = logs | {"epoch": self.state.epoch or 0}
        self.state.log_history.append(logs | {"step": self.state.global_step})
        scored, self.rewards.scored = self.rewards.scored, []
        self.keeper.journal.add(self.state.log_history[-1], scored)
        self.notify("on_log", logs)

    def notify(self, event: str, *details: Any) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, *details)

    def own_name(self, name: str) -> str | None:
        """What the bare model calls a weight or a module, or None for a stale copy. Extend it for another wrapper."""
        return own_name(self.model, name)

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Save the model, or its adapter alone, with the tokenizer. If its weights are split, call it on every rank."""
        if extracts_graphs_only():
            return
        folder = Path(output_dir or self.args.output_dir)
        with self.ranks.together("save_model") if self.topology.splits_weights else nullcontext():
            if self.ranks.is_first:
                folder.mkdir(parents=True, exist_ok=True)  # Given a file, transformers would only log an error.
                self.processing_class.save_pretrained(folder)
            self.model.save_pretrained(folder)

    @on_every_rank
    def load_checkpoint(self, folder: str | Path | bool) -> None:
        """True stands for the newest in `output_dir` that is whole."""
        found = find_checkpoint(folder, self.args.output_dir)
        load_run(found, self.run, self.updater)
        self.keeper.resumed_from(found)

    def save_with_state(self, folder: Path) -> None:
        self.save_model(folder)
        self.ranks.first(lambda: self.state.save_to_json(folder / "trainer_state.json"))
        if not self.args.save_only_model:
            save_run(folder, self.run, self.updater)


class NeuronRLOOTrainer(NeuronGRPOTrainer):
    """Takes the arguments of `trl.RLOOTrainer`, which are the first eleven of `trl.GRPOTrainer`."""

    config_base = NeuronRLOOConfig
