"""Building the parts of a trainer from its arguments."""

import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice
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

from grpo_runtime.checkpoint.format import identity_of
from grpo_runtime.checkpoint.manager import CheckpointManager
from grpo_runtime.data import check_dataset, check_training_set, first_row, is_stream
from grpo_runtime.launch import launched_in_bf16
from grpo_runtime.rewards.functions import RewardFunc, RewardFunctions
from grpo_runtime.vllm.rank_zero import RankZero

from ..algorithm.entropy import EntropyControl
from ..backends import extracts_graphs_only, open_backend
from ..config import NeuronGRPOConfig
from ..model.loading import load_model, load_tokenizer
from ..model.policy import Policy
from ..model.saving import save_through_host
from ..packing.planner import RowPlanner
from ..parallel import open_placement
from ..parallel.process_group import Ranks
from ..param_names import own_name, own_names
from ..rollout.dynamic_sampling import Drawer
from ..rollout.generate import RolloutMaker
from ..rollout.prompts import PromptEncoder, PromptOrder, StreamOrder, find_stop_ids
from ..sampling.decode import Decoder
from ..sampling.scheduler import LocalSampler, Sampler, share_runs
from ..support import check_launch, refuse_arguments
from ..topology import Topology, topology_of
from ..training.optimizer import StaticOptimizer
from ..training.programs import Learner
from ..training.state import RunState
from ..training.step import Update, Updater
from ..training.zero1 import Zero1Optimizer
from .callbacks import CompileNotices, RewardProgress
from .probe import check_static, one_layer_of_weights, probe
from .trl_compat import ScriptSupport
from .vllm import OverlappingSampler, ServedPolicy

ROWS_OF_A_STREAM = 1000  # Read ahead, to find its buckets


class Assembly(ScriptSupport):
    config_base: Any
    save_with_state: Any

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
        rollout_func: Callable[[list[Any], Any], dict[str, Any]] | None = None,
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
            first = RankZero(self.ranks.is_rank_zero, self.ranks.all_gather)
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
        self.checkpoints = CheckpointManager(
            args, progress, self.save_with_state, ranks.first, ranks.all_gather, ranks.is_rank_zero, ranks.count == 1
        )
        self.backend.on_compile = notices = CompileNotices(speaks=ranks.is_rank_zero and not args.disable_tqdm)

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

    def evaluation_sets(self, given: Any, prefix: str) -> dict[str, tuple[Any, list[int]]]:
        """Each with the lengths that stand for its buckets."""
        sets = (
            {f"{prefix}_{name}": data for name, data in given.items()} if isinstance(given, dict) else {prefix: given}
        )
        for dataset in sets.values():
            check_dataset(dataset, 1, "eval_dataset")
        return {name: (dataset, self.encoder.check(dataset, "eval_dataset")) for name, dataset in sets.items()}

    def notify(self, event: str, *details: Any) -> None:
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, *details)

    def own_name(self, name: str) -> str | None:
        """What the bare model calls a weight or a module, or None for a stale copy. Extend it for another wrapper."""
        return own_name(self.model, name)
