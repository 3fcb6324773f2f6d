"""Stopping a run and going on from the same place, also in the middle of a rollout."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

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
from grpo_runtime.vllm.client import EngineError

from ..rollouts import Batch
from .parallel import placed_like, whole

PLAIN = ("rollouts_taken", "unused", "entropy_coef", "applied_entropy_coef")
PROGRESS = ("global_step", "num_input_tokens_seen", "log_history")


def by_own_name(trainer: Any, kind: str) -> dict[str, Tensor]:
    return {trainer.own_name(name) or name: weight for name, weight in getattr(trainer, kind).items()}


def save_run(trainer: Any, folder: Path) -> None:
    state = {name: getattr(trainer, name) for name in PLAIN}
    state |= {kind: by_own_name(trainer, kind) for kind in ("weights", "ref_weights")}
    state |= {name: getattr(trainer.state, name) for name in PROGRESS}
    state["moments"] = trainer.optimizer.state_dict()["state"]
    state["rollout"] = vars(trainer.rollout) if trainer.unused else None
    state = tree_map_only(Tensor, whole, state)
    state |= {
        "identity": trainer.identity,
        "skips": asdict(trainer.skips),
        "random": trainer.ranks.gather(random_state()),
    }
    if trainer.ranks.is_rank_zero:
        folder.mkdir(parents=True, exist_ok=True)
        write_state(folder, state, type(trainer.args).__name__, trainer.args)
    trainer.ranks.gather(None)  # So that no rank reads it before it is written


def rewinder(trainer: Any) -> Callable[[], None]:
    """What puts the run back as it now stands, after a step that has used micro-batches and then failed."""
    before = {"rollouts_taken": trainer.rollouts_taken, "unused": list(trainer.unused)}
    before["rollout"], tokens = getattr(trainer, "rollout", None), trainer.state.num_input_tokens_seen

    def rewind() -> None:
        vars(trainer).update(before)
        trainer.state.num_input_tokens_seen = tokens
        trainer.rollout_metrics.clear()
        trainer.batches = islice(trainer.prompt_batches(), trainer.rollouts_taken, None)

    return rewind


@contextmanager
def saved_if_the_engine_fails(trainer: Any) -> Iterator[None]:
    try:
        yield
    except EngineError as error:
        if not trainer.state.global_step:
            raise
        folder = trainer.save_checkpoint()
        raise EngineError(f"{error}\nThe run is saved in {folder}.") from None


def load_run(trainer: Any, folder: Path) -> None:
    if trainer.rollouts_taken:
        raise ValueError("This trainer has trained already. Build a new one to resume with.")
    state, device = read_state(folder, type(trainer.args).__name__, trainer.args), trainer.model.device
    check_fits(state, by_own_name(trainer, "weights"), bool(trainer.ref_weights), folder)
    check_identity(state["identity"], trainer.identity, folder)
    for kind in ("weights", "ref_weights"):
        for name, weight in by_own_name(trainer, kind).items():
            if name in state[kind]:
                weight.detach().copy_(placed_like(weight, state[kind][name]))
    weights = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
    for index, moments in state["moments"].items():
        moments |= {kind: placed_like(weights[index], value) for kind, value in moments.items() if kind != "step"}
    load_moments(trainer.optimizer, state["moments"])
    set_step(trainer.schedule, state["global_step"])
    vars(trainer).update({name: state[name] for name in PLAIN})
    vars(trainer.state).update({name: state[name] for name in PROGRESS})
    trainer.skips = SkippedSteps(**state["skips"])
    set_random_state(state["random"][trainer.ranks.rank % len(state["random"])])
    if state["rollout"]:
        trainer.rollout = Batch(**tree_map_only(Tensor, lambda tensor: tensor.to(device), state["rollout"]))
    deque(islice(trainer.batches, trainer.rollouts_taken), maxlen=0)  # The prompts that were used
