"""What the recorder needs of a kind of trainer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from dataclasses import fields
from typing import Any, ClassVar, Literal, Protocol

import torch
from torch import Tensor
from transformers import TrainerCallback

from ..api.tensors import full_tensor, unwrapped_name
from ..private.transformers import SAVE_CHECKPOINT
from ..trace.format import Hyperparameters
from ..trace.values import as_data
from .notes import Notes

STATE = ("exp_avg", "exp_avg_sq", "step")
SAVING = (SAVE_CHECKPOINT, "save_checkpoint", "save_model", "push_to_hub")
# Of options that no verdict needs, and that may hold a credential or an address
PRIVATE = re.compile(r"((^|_)(token|key|secret|password|url|host|dir)|^model_init_kwargs|^run_name)$")
State = dict[str, dict[str, Tensor]]  # By its kind, and then by weight


class Events(Protocol):
    def begin_step(self) -> None: ...
    def before_update(self) -> None: ...
    def after_update(self) -> None: ...
    def end_step(self) -> None: ...


class TrainerView(ABC):
    conventions: ClassVar[dict[str, Any]] = {}
    continues_last_turn, adds_router_loss, clips_before_update = True, False, True
    template_stop_ids: list[int] | None = None
    algorithm: Literal["grpo", "rloo"]
    library_config: type  # What a subclass's config extends
    data_parallel_size: int
    is_rank_zero: bool
    all_gather: Callable[[Any], list[Any]]
    has_own_optimizer = False  # The user gave it one, or a schedule, so the options do not describe them.

    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer

    @abstractmethod
    def attach(self, events: Events) -> None: ...

    @abstractmethod
    def watch(self, stack: ExitStack, notes: Notes) -> None:
        """Listen to one step. Closing the stack completes the notes."""

    def options(self) -> dict[str, Any]:
        """Under the names of trl.GRPOConfig."""
        config = self.trainer.args
        return {
            each.name: as_data(getattr(config, each.name)) for each in fields(config) if not PRIVATE.search(each.name)
        }

    def not_judged(self) -> Iterable[tuple[str, str]]:
        """Each stage that something of this trainer's keeps from being judged, and why."""
        return ()

    def stop_saving(self) -> None:
        """For a run that will be cut short. A checkpoint would push real ones out of `save_total_limit`."""
        for owner in filter(None, [self.trainer, getattr(self.trainer, "loop", None)]):
            for name in (name for name in SAVING if hasattr(owner, name)):
                setattr(owner, name, lambda *_, **__: None)

    @property
    def model(self) -> Any:
        return self.trainer.model

    @property
    def tokenizer(self) -> Any:
        return getattr(self.trainer.processing_class, "tokenizer", self.trainer.processing_class)

    @property
    def optimizer(self) -> Any:
        return self.trainer.optimizer

    @property
    def half_precision(self) -> Literal["bf16", "fp16"] | None:
        """That of its autocast."""
        return "bf16" if self.trainer.args.bf16 else None

    @property
    def why_no_tensors(self) -> str:
        return ""

    def weights(self) -> dict[str, Tensor]:
        return {unwrapped_name(name): weight for name, weight in self.model.named_parameters()}

    def bytes_of(self, weight: Tensor) -> int:
        """Over all of its shards."""
        return weight.numel() * weight.itemsize

    def read(self, weight: Tensor, tensor: Tensor) -> Tensor:
        """A whole copy on the host of a weight, or of a tensor that is sharded as it is. Every rank calls this."""
        return full_tensor(tensor).clone()

    def state(self, names: Collection[str]) -> State:
        found: State = {kind: {} for kind in STATE}
        for name, weight in self.weights().items():
            held = self.optimizer.state.get(weight, {}) if name in names else {}
            for kind in STATE:
                if isinstance(held.get(kind), Tensor):
                    found[kind][name] = self.read(weight, held[kind])
        return found

    def optimizer_kind(self) -> str:
        kind, groups = type(self.optimizer), self.optimizer.param_groups
        if not any(group.get(name) for group in groups for name in ("amsgrad", "maximize", "momentum")):
            is_plain_adam = kind is torch.optim.Adam and not any(group["weight_decay"] for group in groups)
            if kind is torch.optim.AdamW or is_plain_adam:
                return "adamw"
            if kind is torch.optim.SGD:
                return "sgd"
        return f"{kind.__module__}.{kind.__name__}"

    def hyperparameters(self) -> dict[str, Hyperparameters]:
        groups = {weight: group for group in self.optimizer.param_groups for weight in group["params"]}
        return {name: Hyperparameters(**groups[each]) for name, each in self.weights().items() if each in groups}


class EventsCallback(TrainerCallback):
    def __init__(self, events: Events) -> None:
        self.events = events

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.events.begin_step()

    def on_pre_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.events.before_update()

    def on_optimizer_step(self, *_: Any, **__: Any) -> None:
        self.events.after_update()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.events.end_step()
