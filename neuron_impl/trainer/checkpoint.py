"""The state of a run in a checkpoint, so that it goes on as if unbroken, also in the middle of a rollout."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from grpo_runtime.checkpoint.format import (
    check_fits,
    check_identity,
    load_moments,
    random_state,
    read_state,
    reward_states,
    set_random_state,
    set_step,
    write_state,
)
from grpo_runtime.checkpoint.migration import migrate_text_only
from grpo_runtime.monitor.health import SkippedSteps
from grpo_runtime.rewards.functions import RewardFunctions

from ..algorithm.entropy import EntropyControl
from ..backends import Backend
from ..options import NeuronOptions
from ..training.device_batch import PackedBatch, Packer
from ..training.loss_scale import LossScale
from ..training.state import RunState
from ..training.step import Updater
from ..types import Trajectory

PROGRESS = ("global_step", "epoch", "num_input_tokens_seen", "log_history", "best_metric", "best_global_step")


def save_run(folder: Path, run: RunState, updater: Updater, rewards: RewardFunctions) -> None:
    """Full tensors, which every rank helps to gather, so that it can be resumed on other devices.

    The keys are those of format 1: none may change, and a new one must be optional.
    """
    config, placement, ranks = updater.config, updater.placement, updater.placement.ranks
    used_up = run.batches_used == len(run.batches) * config.num_iterations
    state = {
        "weights": dict(zip(trainable(updater), placement.gather_to_host(placement.shards()), strict=False)),
        "ref_weights": run.reference_weights and placement.gather_to_host(run.reference_weights),
        "moments": run.optimizer.state_dict()["state"],
        "progress": {name: getattr(run.progress, name) for name in PROGRESS},
        "entropy": asdict(run.entropy),
        "unlogged": dict(run.unlogged.entries),
        "rollouts_taken": run.rollouts_taken,
        "rollout": [] if used_up else [saved_batch(batch, updater.backend) for batch in run.batches],
        "parts_used": 0 if used_up else run.batches_used,
        "identity": run.identity,
        "skips": asdict(run.skips),
        "random": ranks.all_gather(random_state()),
        "ahead": run.server and run.server.state_dict(),
        "rewards": ranks.all_gather_dp(rewards.state_dict()),
        "owes_evaluation": run.owes_evaluation,
        "loss_scale": asdict(run.loss_scale),
    }
    ranks.on_rank_zero(lambda: write_state(folder, state, writer(config), config))


def load_run(folder: Path, run: RunState, updater: Updater, rewards: RewardFunctions) -> None:
    config, placement, ranks = updater.config, updater.placement, updater.placement.ranks
    state, weights = read_state(folder, writer(config), config), trainable(updater)
    shapes = {name: torch.empty(placement.full_shape(weight), device="meta") for name, weight in weights.items()}
    migrate_text_only(state, shapes, run.identity)
    check_fits(state, shapes, bool(run.reference_weights), folder)
    check_identity(state["identity"], run.identity, folder)
    rewards.load_state_dict(reward_states(state, ranks.dp_rank))
    placement.store(placement.shards_from_host([state["weights"][name] for name in weights]))
    if state["ref_weights"]:
        run.reference_weights = placement.shards_from_host(state["ref_weights"])
    load_moments(run.optimizer, state["moments"])
    set_step(run.schedule, state["progress"]["global_step"])
    vars(run.progress).update(state["progress"])
    run.entropy = EntropyControl(**state["entropy"])
    run.skips = SkippedSteps(**state["skips"])
    set_random_state(state["random"][ranks.rank % len(state["random"])])
    run.owes_evaluation = state.get("owes_evaluation", False)
    run.loss_scale = LossScale(**state.get("loss_scale", {}))
    run.unlogged.take()
    run.unlogged.entries.update(state["unlogged"])
    run.rollouts_taken, run.batches_used = state["rollouts_taken"], state["parts_used"]
    run.batches = [loaded_batch(batch, updater.packer, updater.skips_flat_rows(run)) for batch in state["rollout"]]
    if run.server:
        run.server.load_state_dict(state.get("ahead"))


def load_weights(folder: Path, updater: Updater) -> None:
    """Those alone. The rest of the run stays as it is."""
    saved = read_state(folder, writer(updater.config), updater.config)["weights"]
    updater.placement.store(updater.placement.shards_from_host([saved[name] for name in trainable(updater)]))


def writer(config: NeuronOptions) -> str:
    return f"Neuron{config.algorithm.upper()}Trainer"


def trainable(updater: Updater) -> dict[str, torch.Tensor]:
    model, name_of = updater.learner.model, updater.placement.name_of
    return {name_of(name) or name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def saved_batch(batch: PackedBatch, backend: Backend) -> dict[str, Any]:
    """By trajectory, so that the rows may have other shapes when it is loaded."""
    old, ref = backend.download(
        [[row.old_log_probs_T for row in batch.rows], [row.ref_log_probs_T for row in batch.rows]]
    )
    return {
        "samples": list(map(asdict, batch.trajectories)),
        "old": batch.by_trajectory(old),
        "ref": batch.by_trajectory(ref),
    }


def loaded_batch(saved: dict[str, Any], packer: Packer, flat_apart: bool) -> PackedBatch:
    batch = packer.pack([Trajectory(**fields) for fields in saved["samples"]], flat_apart)
    old, ref = packer.ranks.dp_shard(saved["old"]), packer.ranks.dp_shard(saved["ref"])
    for row in batch.rows:
        on_host = [row.target_values(kind[index].tolist() for index in row.indices) for kind in (old, ref)]
        (row.old_log_probs_T, row.ref_log_probs_T), row.has_old = packer.backend.upload(on_host), True
    return batch
