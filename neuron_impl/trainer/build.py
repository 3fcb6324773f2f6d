"""Building the parts of a trainer. Each function takes what it needs, and returns what it has made."""

import math
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TrainerState, get_scheduler

from grpo_runtime.checkpoint.manager import CheckpointManager
from grpo_runtime.data import check_training_set, is_stream
from grpo_runtime.vllm.own_server import has_server
from grpo_runtime.vllm.rank_zero import RankZero

from ..algorithm.entropy import EntropyControl
from ..backends import Backend, best_backend, open_backend
from ..model.loading import load_model, tokenizer_for
from ..model.policy import Policy
from ..options import NeuronOptions
from ..packing.planner import RowPlanner
from ..parallel.layout import Casts, Placement
from ..parallel.process_group import Ranks
from ..rollout.data_order import DatasetOrder, StreamOrder
from ..rollout.vllm import OverlappingSampler
from ..topology import Topology, topology_of
from ..training.bitsandbytes_optimizer import CLASSES as BITSANDBYTES
from ..training.bitsandbytes_optimizer import BitsAndBytesOptimizer
from ..training.device_batch import Packer
from ..training.optimizer import StaticOptimizer
from ..training.programs import Learner
from ..training.router_loss import router_coefficient
from ..training.served_policy import ServedPolicy
from ..training.state import RunState
from ..training.step import Updater
from ..training.zero1 import Zero1Optimizer
from ..types import ModelFacts
from .device_probe import check_static


class HostModel(NamedTuple):
    """A model that is still on the CPU."""

    model: Any
    casts: Casts
    tokenizer: PreTrainedTokenizerBase


def build_order(dataset: Any, config: NeuronOptions) -> DatasetOrder | StreamOrder:
    prompts = config.generation_batch_size // config.num_generations
    check_training_set(dataset, prompts, config.max_steps)
    order_class = StreamOrder if is_stream(dataset) else DatasetOrder
    return order_class(dataset, prompts, bool(config.shuffle_dataset), config.seed)


def build_topology(config: NeuronOptions) -> Topology:
    topology = topology_of(config)
    if (config.fsdp or config.zero1) and topology == Topology():
        warnings.warn(
            "fsdp and zero1 have no effect on one device. Start several processes, or on XLA set spmd_devices.",
            stacklevel=3,
        )
    return topology


def open_devices(config: NeuronOptions, topology: Topology) -> tuple[Ranks, Backend]:
    """The processes are joined first, as TorchNeuron requires. XLA's collectives do not go through their group."""
    name = best_backend(config.use_cpu, topology) if config.backend == "auto" else config.backend
    ranks = Ranks(topology, config.ddp_timeout, use_cpu=config.use_cpu or name == "xla")
    return ranks, open_backend(
        name, config.use_cpu, topology, config.compiler, replay=config.xla_replay, verify=config.verify_model
    )


def load_on_host(
    model: Any, peft_config: Any, tokenizer: Any, quantization: Any, config: NeuronOptions, topology: Topology
) -> HostModel:
    model, casts = load_model(model, peft_config, config, topology.splits_weights, quantization)
    return HostModel(model, casts, tokenizer_for(model, tokenizer, config))


def place_policy(
    model: Any, casts: Casts, facts: ModelFacts, half: torch.dtype | None, placement: Placement, config: NeuronOptions
) -> tuple[Policy, list[Tensor]]:
    """Move the model to its devices. Also gives the weights of the reference policy, if there is a KL term."""
    chunk_tokens = config.logit_chunk_tokens * placement.devices_per_row
    policy = Policy(model, placement, facts.packed, half, chunk_tokens, facts.resumes_scan)
    return policy, placement.place(model, casts, keep_copy=config.beta > 0)


def check_policy(policy: Policy, config: NeuronOptions) -> None:
    check_static(policy)
    if config.activation_offloading and policy.recomputes_for_offload:
        warnings.warn(
            f"activation_offloading: with backend={policy.backend.name!r}, activations are recomputed and not moved "
            "to the host, as a copy there would cut the graph.",
            stacklevel=3,
        )


def build_updater(policy: Policy, facts: ModelFacts, config: NeuronOptions, on_cpu: bool) -> Updater:
    placement = policy.placement
    planner = RowPlanner.for_run(config, facts, placement.devices_per_row, on_cpu)
    coefficient = router_coefficient(policy.model, config)
    planner.one_per_row, planner.max_completion_length = (
        policy.one_per_row,
        config.max_completion_length + bool(coefficient),
    )
    packer = Packer(planner, placement.backend, placement.ranks, config.micro_batch_size if coefficient else 0)
    packer.shares_prefix = facts.packed and not policy.mixers
    # Sharded weights need the same passes on every rank, and whoever lists the sizes of rows gets those.
    packer.fits_rows = placement.backend.takes_any_shape and not (
        placement.topology.splits_weights or config.row_buckets
    )
    return Updater(config, Learner(policy, config), packer, coefficient)


def build_server(
    updater: Updater, ranks: Ranks, tokenizer: PreTrainedTokenizerBase, stop_ids: frozenset[int]
) -> OverlappingSampler | None:
    backend = updater.backend
    if not has_server(updater.config, updater.learner.model, backend.hardware.lower()):
        return None
    policy, rank_zero = ServedPolicy(updater.learner, updater.packer), RankZero(ranks.is_rank_zero, ranks.all_gather)
    return OverlappingSampler(policy, rank_zero, updater.config, tokenizer, stop_ids)


def steps_per_epoch(order: DatasetOrder | StreamOrder, config: NeuronOptions) -> int:
    if isinstance(order, StreamOrder):
        return config.max_steps
    micro_batches = order.per_epoch * config.steps_per_generation * config.num_iterations
    return math.ceil(micro_batches / config.gradient_accumulation_steps)


def planned_progress(epoch_steps: int, config: NeuronOptions) -> TrainerState:
    steps = config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * epoch_steps)
    epochs = math.ceil(steps / epoch_steps)
    progress = TrainerState(max_steps=steps, num_train_epochs=epochs, train_batch_size=config.train_batch_size)
    progress.compute_steps(config, steps)
    return progress


def build_optimizer(policy: Policy, config: NeuronOptions) -> StaticOptimizer:
    placement, topology = policy.placement, policy.placement.topology
    if any(config.optim == name for name in BITSANDBYTES):
        name = f"optim={getattr(config.optim, 'value', config.optim)!r}"
        if policy.backend.name != "eager" or topology.splits_weights or topology.zero1:
            warnings.warn(f"{name} needs backend='eager' and no sharding. AdamW's state is kept in fp32.", stacklevel=4)
        elif not find_spec("bitsandbytes"):
            raise ModuleNotFoundError(f"{name} needs bitsandbytes. Install it, or set optim='adamw_torch'.")
        else:
            return BitsAndBytesOptimizer(placement, config, policy.model)
    return (Zero1Optimizer if topology.zero1 else StaticOptimizer)(placement, config)


def build_run(
    progress: TrainerState, policy: Policy, reference_weights: list[Tensor], config: NeuronOptions
) -> RunState:
    optimizer = build_optimizer(policy, config)
    steps = progress.max_steps
    schedule = get_scheduler(
        config.lr_scheduler_type, optimizer, config.get_warmup_steps(steps), steps, config.lr_scheduler_kwargs
    )
    return RunState(progress, optimizer, schedule, reference_weights, EntropyControl(config.entropy_coef))


def build_checkpoints(
    progress: TrainerState, write: Callable[[Path], None], ranks: Ranks, config: NeuronOptions
) -> CheckpointManager:
    return CheckpointManager(
        config, progress, write, ranks.on_rank_zero, ranks.all_gather, ranks.is_rank_zero, ranks.world_size == 1
    )
