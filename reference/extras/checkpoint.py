"""Stopping a run and going on from the same place, also in the middle of a rollout."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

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
from grpo_runtime.torch_private import map_tensors

from ..rollout import Batch
from .parallel import full_tensor, shard_like

if TYPE_CHECKING:
    from .trainer import GRPOTrainer

# These names are part of checkpoint format 1.
LOOP = ("rollouts_taken", "unused", "entropy_coef", "applied_entropy_coef")
PROGRESS = ("global_step", "num_input_tokens_seen", "log_history")


def weights_of(trainer: GRPOTrainer) -> dict[str, dict[str, Tensor]]:
    """The policy's and the reference policy's, by their unwrapped names."""
    kinds = {"weights": trainer.weights, "ref_weights": trainer.ref_weights}
    return {kind: {trainer.own_name(name) or name: each[name] for name in each} for kind, each in kinds.items()}


def fields_of(rollout: Batch) -> dict[str, Any]:
    """Those of a variant only if it uses them, so that every reader of format 1 opens a stock run."""
    unused = {"token_advantages_BT": rollout.token_advantages_BT is None, "kept_fraction": rollout.kept_fraction == 1}
    return {name: value for name, value in vars(rollout).items() if not unused.get(name)}


def save_run(trainer: GRPOTrainer, folder: Path) -> None:
    state = {name: getattr(trainer.loop, name) for name in LOOP} | weights_of(trainer)
    state |= {name: getattr(trainer.state, name) for name in PROGRESS}
    state["moments"] = trainer.optimizer.state_dict()["state"]
    state["rollout"] = fields_of(trainer.loop.rollout) if trainer.loop.rollout and trainer.loop.unused else None
    state = map_tensors(full_tensor, state)
    state |= {"identity": trainer.identity, "skips": asdict(trainer.skips)}
    state["random"] = trainer.ranks.all_gather_dp(random_state())
    state["rewards"] = trainer.ranks.all_gather_dp(trainer.rewards.state_dict())

    def write() -> None:
        folder.mkdir(parents=True, exist_ok=True)
        write_state(folder, state, type(trainer.args).__name__, trainer.args.runtime)

    trainer.ranks.on_rank_zero(write)


def load_run(trainer: GRPOTrainer, folder: Path) -> None:
    if trainer.loop.rollouts_taken:
        raise ValueError("This trainer has trained already. Build a new one to resume with.")
    state, live = read_state(folder, type(trainer.args).__name__, trainer.args.runtime), weights_of(trainer)
    migrate_text_only(state, live["weights"], trainer.identity)
    check_fits(state, live["weights"], bool(trainer.ref_weights), folder)
    check_identity(state["identity"], trainer.identity, folder)
    trainer.rewards.load_state_dict(reward_states(state, trainer.ranks.dp_rank))
    for kind in ("weights", "ref_weights"):
        for name, weight in live[kind].items():
            if name in state[kind]:
                weight.detach().copy_(shard_like(weight, state[kind][name]))
    weights = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
    for index, moments in state["moments"].items():
        moments |= {kind: shard_like(weights[index], value) for kind, value in moments.items() if kind != "step"}
    load_moments(trainer.optimizer, state["moments"])
    set_step(trainer.schedule, state["global_step"])

    trainer.loop = replace(trainer.loop, **{name: state[name] for name in LOOP})
    if state["rollout"]:
        trainer.loop.rollout = Batch(**map_tensors(lambda tensor: tensor.to(trainer.model.device), state["rollout"]))
    for name in PROGRESS:
        setattr(trainer.state, name, state[name])
    trainer.skips = SkippedSteps(**state["skips"])
    set_random_state(state["random"][trainer.ranks.dp_rank % len(state["random"])])
    deque(islice(trainer.batches, trainer.loop.rollouts_taken), maxlen=0)  # The prompts that were used


def rewinder(trainer: GRPOTrainer) -> Callable[[], None]:
    """What puts the run back as it now stands, after a step that has used micro-batches and then failed."""
    loop, tokens = replace(trainer.loop, unused=list(trainer.loop.unused)), trainer.state.num_input_tokens_seen

    def rewind() -> None:
        trainer.loop, trainer.state.num_input_tokens_seen = loop, tokens
        trainer.rollout_metrics.clear()
        trainer.batches = islice(trainer.prompt_batches(), loop.rollouts_taken, None)

    return rewind
