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
    set_random_state,
    set_step,
    write_state,
)
from grpo_runtime.monitor.health import SkippedSteps

from ..algorithm.entropy import EntropyControl
from ..rollout.generate import Sample
from ..training.device_batch import Part
from ..training.state import RunState
from ..training.step import Updater

PROGRESS = ("global_step", "epoch", "num_input_tokens_seen", "log_history")


def save_run(folder: Path, run: RunState, updater: Updater) -> None:
    """Whole tensors, which every rank helps to gather, so that it can be resumed on other devices."""
    config, placement = updater.config, updater.learner.placement
    used_up = run.parts_used == len(run.parts) * config.num_iterations
    state = {
        "weights": dict(zip(trainable(updater), placement.download(placement.pieces()), strict=False)),
        "ref_weights": run.reference_weights and placement.download(run.reference_weights),
        "moments": run.optimizer.state_dict()["state"],
        "progress": {name: getattr(run.progress, name) for name in PROGRESS},
        "entropy": asdict(run.entropy),
        "unlogged": dict(run.unlogged.entries),
        "rollouts_taken": run.rollouts_taken,
        "rollout": [] if used_up else [saved_part(part, placement.backend.download) for part in run.parts],
        "parts_used": 0 if used_up else run.parts_used,
        "identity": run.identity,
        "skips": asdict(run.skips),
        "random": placement.ranks.all_gather(random_state()),
        "ahead": run.server and run.server.state_dict(),
    }
    placement.ranks.first(lambda: write_state(folder, state, writer(config), config))


def load_run(folder: Path, run: RunState, updater: Updater) -> None:
    config, placement = updater.config, updater.learner.placement
    state, weights = read_state(folder, writer(config), config), trainable(updater)
    shapes = {name: torch.empty(placement.whole_shape(weight), device="meta") for name, weight in weights.items()}
    check_fits(state, shapes, bool(run.reference_weights), folder)
    check_identity(state["identity"], run.identity, folder)
    placement.store(placement.upload([state["weights"][name] for name in weights]))
    if state["ref_weights"]:
        run.reference_weights = placement.upload(state["ref_weights"])
    load_moments(run.optimizer, state["moments"])
    set_step(run.schedule, state["progress"]["global_step"])
    vars(run.progress).update(state["progress"])
    run.entropy = EntropyControl(**state["entropy"])
    run.skips = SkippedSteps(**state["skips"])
    set_random_state(state["random"][placement.ranks.rank % len(state["random"])])
    run.unlogged.take()
    run.unlogged.entries.update(state["unlogged"])
    run.rollouts_taken, run.parts_used = state["rollouts_taken"], state["parts_used"]
    run.parts = [loaded_part(part, updater) for part in state["rollout"]]
    if run.server:
        run.server.load_state_dict(state.get("ahead"))


def writer(config: Any) -> str:
    return f"Neuron{config.algorithm.upper()}Trainer"


def trainable(updater: Updater) -> dict[str, Any]:
    model, name_of = updater.learner.policy.model, updater.learner.placement.name_of
    return {name_of(name) or name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def saved_part(part: Part, download: Any) -> dict[str, Any]:
    """By sample, so that the rows may have other shapes when it is loaded."""
    old, ref = download([[row.old_log_probs_T for row in part.rows], [row.ref_log_probs_T for row in part.rows]])
    return {"samples": list(map(asdict, part.samples)), "old": part.by_sample(old), "ref": part.by_sample(ref)}


def loaded_part(saved: dict[str, Any], updater: Updater) -> Part:
    part = updater.pack([Sample(**sample) for sample in saved["samples"]])
    old, ref = part.ranks.own(saved["old"]), part.ranks.own(saved["ref"])
    for row in part.rows:
        on_host = [row.slot_values(kind[place].tolist() for place in row.places) for kind in (old, ref)]
        (row.old_log_probs_T, row.ref_log_probs_T), row.has_old = updater.learner.backend.upload(on_host), True
    return part
