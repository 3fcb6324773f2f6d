"""What one process sees of a step, and joining that of several."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import wraps
from statistics import fmean
from typing import Any

from grpo_runtime.rewards.model import RewardModel

from ..api.job import TrainedSample
from ..private.hooks import Hook, around
from ..trace.format import NOT_COLUMNS, Draw, Rewarded, Sampled, Step, Trained
from ..trace.values import as_data

RewardCall = tuple[Callable[..., Any], dict[str, Any]]  # A function and its arguments


@dataclass
class Notes:
    """A process notes only its own share of each list."""

    step: Step
    first_calls: dict[str, RewardCall] = field(default_factory=dict)  # By reward
    error: str = ""

    def safely(self, hook: Hook) -> Hook:
        """What a trainer keeps in an unexpected form must not end its run."""

        @wraps(hook)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return hook(*args, **kwargs)
            except Exception as error:
                self.error = self.error or f"{type(error).__name__}: {error}"

        return guarded

    @property
    def draw(self) -> Draw:
        return self.step.draws[-1]

    def begin_draw(self, rows: Iterable[Mapping[str, Any]], position: int, is_episodes: bool) -> None:
        self.step.draws.append(Draw(position=position, is_episodes=is_episodes, rows=list(map(as_data, rows))))

    def add_sampled(self, prompt_ids: Iterable[Sequence[int]], completions: Iterable[Sequence[int]]) -> None:
        self.draw.sampled += [
            Sampled(prompt_ids=list(prompt), ids=list(ids), log_probs=getattr(ids, "log_probs", None) or None)
            for prompt, ids in zip(prompt_ids, completions, strict=True)
        ]

    def add_micro_batch(self, samples: Iterable[TrainedSample]) -> None:
        self.step.micro_batches.append([[Trained(**vars(sample)) for sample in samples]])

    def given_to_reward(self, name: str, func: Any, arguments: dict[str, Any]) -> list[Rewarded]:
        """Call it before the function, which may edit what it gets. Gives the entries to put the values in."""
        count = len(arguments["completions"])
        lists = {key: as_data(values) for key, values in lists_in(arguments).items() if key not in NOT_COLUMNS}
        entries = [Rewarded(given={key: lists[key][index] for key in lists}, value=None) for index in range(count)]
        self.draw.rewards.setdefault(name, []).extend(entries)
        if func is not None and not isinstance(func, RewardModel):
            self.first_calls.setdefault(name, (func, arguments))
        return entries


def lists_in(arguments: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The arguments of a reward that have an item for each completion."""
    count = len(arguments["completions"])
    return {name: values for name, values in arguments.items() if isinstance(values, list) and len(values) == count}


def set_values(entries: list[Rewarded], values: Iterable[Any]) -> None:
    for entry, value in zip(entries, values, strict=True):
        entry.value = None if value is None or math.isnan(value) else float(value)


def watch_rewards(stack: ExitStack, rewards: Any, notes: Notes) -> None:
    """Of the `RewardFunctions` that both full trainers of this project have."""
    entries: dict[str, list[Rewarded]] = {}

    def make(method: Hook, calls: dict[str, Any]) -> None:
        for name, func in zip(rewards.names, rewards.funcs, strict=True):
            entries[name] = notes.safely(notes.given_to_reward)(name, func, calls[name].arguments)
        method(calls)

    def rewards_of(method: Hook, name: str, *args: Any) -> list[float]:
        notes.safely(set_values)(entries[name], values := method(name, *args))
        return values

    around(stack, rewards, "make", make)
    around(stack, rewards, "rewards_of", rewards_of)


def joined(shares: Sequence[Step]) -> Step:
    """In the order of the ranks."""
    step, *others = shares
    for other in others:
        for draw, more in zip(step.draws, other.draws, strict=True):
            draw.rows += more.rows
            draw.sampled += more.sampled
            for name, entries in more.rewards.items():
                draw.rewards.setdefault(name, []).extend(entries)
        for parts, more_parts in zip(step.micro_batches, other.micro_batches, strict=False):
            parts.extend(more_parts)
        step.not_recorded |= other.not_recorded
    if losses := [share.log["loss"] for share in shares if "loss" in share.log]:
        step.log["loss"] = fmean(losses)
    return step


def distinct(names: Sequence[str]) -> list[str]:
    return [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]
