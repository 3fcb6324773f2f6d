"""Calling reward functions by TRL's convention, and checking what they return."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from ..options import Options
from .answers import LeakDetector
from .calls import Call, Loop, call_and_wait, takes_keyword
from .copying import copy_data
from .model import RewardModel
from .state import pack, pickling_error, state_owner, unpack
from .turns import TURNS_KEYWORD, AssistantTurn, adds_to_completions
from .worker import Worker, WorkerError

RewardFunc = Callable[..., Any]
MOST_FAILURES_IN_A_ROW = 10  # Even where a failure counts as None
STATE_ADVICE = "Have state_dict return numbers, strings, tensors, arrays and built-in containers of them."
COLUMN_HIDES_TURNS = (
    f"The dataset's column {TURNS_KEYWORD!r} takes the place of the keyword of that name, so the built-in rewards and "
    "reward models see no prefill, and no think tag that decoding took out. Rename the column."
)


class RewardError(RuntimeError):
    """A reward function raised, or returned something that cannot be trained on."""


class RewardFunctions:
    def __init__(self, funcs: Any, config: Options, tokenizers: Any = None, added: Sequence[RewardFunc] = ()) -> None:
        """Each of `funcs` is a function, or a reward model or its name. `tokenizers` are those of the models.

        Those that environments have `added` come last, with a weight of 1.
        """
        funcs, weights = listed(funcs), config.reward_weights
        if not funcs and not added:
            raise ValueError("reward_funcs is empty. Pass a function such as `def reward(completions, **kwargs)`.")
        for name, given in {"reward_weights": weights, "reward_processing_classes": tokenizers}.items():
            if given is not None and len(listed(given)) != len(funcs):
                raise ValueError(
                    f"{name} has {len(listed(given))} entries for {len(funcs)} reward functions. Give one each."
                )
        pairs = zip(funcs, listed(tokenizers) or [None] * len(funcs), strict=True)
        self.funcs = [as_function(func, tokenizer, config) for func, tokenizer in pairs] + list(added)
        self.weights_F = torch.tensor([*(weights or [1.0] * len(funcs)), *[1.0] * len(added)], dtype=torch.float64)
        names = [name_of(func) for func in self.funcs]
        self.names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]
        self.config, self.loop = config, Loop()
        self.workers = {
            name: Worker(partial(call_and_wait, func, Loop()), config.reward_timeout)
            for name, func in zip(self.names, self.funcs, strict=True)
            if config.reward_timeout and not isinstance(func, RewardModel)
        }
        owners = zip(self.names, map(state_owner, self.funcs), strict=True)
        self.owners = {name: owner for name, owner in owners if owner is not None}
        # These change in their workers, so each state goes there with a call and comes back with the result.
        self.worker_states = {name: self.owners[name].state_dict() for name in self.owners if name in self.workers}
        for name, state in list(self.worker_states.items()):
            if error := pickling_error(state):
                self.leave_state_in_worker(name, error)
        self.failures, self.leaks = dict.fromkeys(self.names, 0), LeakDetector()
        self.scored: list[dict[str, Any]] = []  # The latest completions, for the log

    def __call__(
        self,
        rows: Sequence[Mapping[str, Any]],
        texts: Sequence[str],
        completion_ids: Sequence[Sequence[int]],
        trainer_state: Any,
        decoded: Sequence[tuple[Any, AssistantTurn]] | None = None,
    ) -> tuple[Tensor, dict[str, float]]:
        """Score one completion per row. Gives rewards_BF, with NaN for None, and what the functions logged.

        `decoded` is from `CompletionDecoder`. By default a completion is its text, or a message of it for a chat.
        """
        completions = [
            text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
            for row, text in zip(rows, texts, strict=True)
        ]
        turns = [AssistantTurn("", text, text) for text in texts]
        if decoded:
            completions, turns = map(list, zip(*decoded, strict=True))
        columns = dict.fromkeys(name for row in rows for name in row if name not in ("prompt", "completion"))
        self.leaks.observe(rows)
        turns_add = adds_to_completions(turns)
        if TURNS_KEYWORD in columns and turns_add:
            warnings.warn(COLUMN_HIDES_TURNS, stacklevel=1)

        def new_call(func: RewardFunc) -> Call:
            """Each function gets its own copy of each cell for each completion, so an edit reaches nothing else."""
            arguments = {column: [copy_data(row.get(column)) for row in rows] for column in columns} | {
                "prompts": [copy_data(row["prompt"]) for row in rows],
                "completions": list(map(copy_data, completions)),
                "completion_ids": [list(ids) for ids in completion_ids],
                "trainer_state": trainer_state,
            }
            if takes_keyword(func, TURNS_KEYWORD, by_name=not turns_add):
                arguments.setdefault(TURNS_KEYWORD, list(turns))
            return Call(arguments)

        calls = dict(zip(self.names, map(new_call, self.funcs), strict=True))
        self.make(calls)
        results = [self.rewards_of(name, call, texts) for name, call in calls.items()]
        rewards_BF = torch.tensor(results, dtype=torch.float64).T
        if rewards_BF.isnan().all():
            warnings.warn("Every reward of a rollout was None or NaN, so nothing is learned from it.", stacklevel=2)

        extras = {key: each for call in calls.values() for key, each in call.extras.items() if len(each) == len(rows)}
        self.scored = [
            {key: values[index] for key, values in extras.items()}
            | {"prompt": row["prompt"], "completion": text}
            | {"rewards": {name: None if math.isnan(r) else r for name, r in zip(self.names, scores, strict=True)}}
            for index, (row, text, scores) in enumerate(zip(rows, texts, rewards_BF.tolist(), strict=True))
        ]
        logged = [pair for call in calls.values() for pair in call.metrics]
        return rewards_BF, {key: fmean(value for name, value in logged if name == key) for key, _ in logged}

    def make(self, calls: dict[str, Call]) -> None:
        """Those in processes of their own, and those that are async, run side by side."""
        for name, worker in self.workers.items():
            calls[name].state, calls[name].carries_state = self.worker_states.get(name), name in self.worker_states
            worker.submit(calls[name])
        here = [
            calls[name].start(func)
            for name, func in zip(self.names, self.funcs, strict=True)
            if name not in self.workers
        ]
        self.loop.finish(here)
        for name, worker in self.workers.items():
            try:
                calls[name] = worker.result()
            except WorkerError as error:
                calls[name].error = error
            if state_error := calls[name].state_error:
                self.leave_state_in_worker(name, state_error)
            elif name in self.worker_states and not calls[name].error:
                self.worker_states[name] = calls[name].state

    def rewards_of(self, name: str, call: Call, texts: Sequence[str]) -> list[float]:
        forgives = self.config.reward_failure == "none"
        try:
            if error := call.error:
                what = error if isinstance(error, WorkerError) else f"raised {type(error).__name__}: {error}"
                raise RewardError(
                    f"Reward function {name!r} {what}.{hint(call) * ('TypeError' in str(what))}"
                ) from error
            rewards, failed = checked_rewards(name, call.result, texts), 0.0
            self.failures[name] = 0
        except RewardError as error:
            self.failures[name] += 1
            if not forgives:
                raise
            if self.failures[name] >= MOST_FAILURES_IN_A_ROW:
                raise RewardError(f"{error} It has failed {self.failures[name]} times in a row.") from error.__cause__
            warnings.warn(f"{error} Its rewards for this rollout count as None.", stacklevel=1)
            rewards, failed = [math.nan] * len(texts), 1.0
        call.metrics += [(f"rewards/{name}/failed", failed)] * forgives
        return rewards

    # The state of the reward objects

    def leave_state_in_worker(self, name: str, error: str) -> None:
        del self.owners[name], self.worker_states[name]
        warnings.warn(
            f"The state of the reward {name!r} is not saved, or put back after an evaluation or a failed step: under "
            f"reward_timeout it has to be pickled, which raised {error}. {STATE_ADVICE}",
            stacklevel=1,
        )

    def states(self) -> dict[str, Any]:
        here = {name: owner.state_dict() for name, owner in self.owners.items() if name not in self.workers}
        return here | self.worker_states

    def set_states(self, states: Mapping[str, Any]) -> None:
        for name, state in states.items():
            if name in self.worker_states:
                self.worker_states[name] = state
            elif name in self.owners:
                self.owners[name].load_state_dict(state)

    def rewinder(self) -> Callable[[], None]:
        """What puts them back as they now stand, after an evaluation or a step that is taken back."""
        return partial(self.set_states, copy_data(self.states()))

    def state_dict(self) -> dict[str, Any]:
        """For a checkpoint, which is worth more without one reward's state than not written."""
        packed = {}
        for name, state in self.states().items():
            try:
                packed[name] = pack(state)
            except TypeError as error:
                warnings.warn(f"The state of the reward {name!r} is not saved: {error}. {STATE_ADVICE}", stacklevel=1)
        return packed

    def load_state_dict(self, packed: Mapping[str, Any]) -> None:
        for name in sorted(self.owners.keys() - packed.keys()):
            warnings.warn(f"The checkpoint has no state for the reward {name!r}, which starts anew.", stacklevel=1)
        for name in sorted(packed.keys() - self.owners.keys()):
            warnings.warn(f"The checkpoint has a state for the reward {name!r}, which nothing takes.", stacklevel=1)
        self.set_states({name: unpack(state) for name, state in packed.items() if name in self.owners})


def hint(call: Call) -> str:
    keywords = ", ".join([*call.arguments, "log_metric", "log_extra"])
    return f" It is called with the keywords {keywords}: take the unused ones with **kwargs."


def listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def as_function(func: Any, tokenizer: Any, config: Options) -> RewardFunc:
    if isinstance(func, str | PathLike | torch.nn.Module):
        return RewardModel(func, tokenizer, config)
    if not callable(func):
        raise ValueError(f"reward_funcs holds a {type(func).__name__}. Pass functions, reward models or their names.")
    return func


def concat_rewards(shards: Sequence[tuple[Tensor, dict[str, float]]]) -> tuple[Tensor, dict[str, float]]:
    """The rewards of several ranks, and the mean of what they logged."""
    keys = dict.fromkeys(key for _, logged in shards for key in logged)
    means = {key: fmean(logged[key] for _, logged in shards if key in logged) for key in keys}
    return torch.cat([rewards_BF for rewards_BF, _ in shards]), means


def name_of(func: Any) -> str:
    return getattr(func, "__name__", None) or (name_of(func.func) if hasattr(func, "func") else type(func).__name__)


def checked_rewards(name: str, result: Any, texts: Sequence[str]) -> list[float]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(texts):
        found = f"{len(values)} rewards" if isinstance(values, list | tuple) else f"a {type(values).__name__}"
        raise RewardError(
            f"Reward function {name!r} returned {found} for {len(texts)} completions. "
            "Return a list with one number, or None, for each completion."
        )
    rewards = []
    for index, value in enumerate(values):
        try:
            reward = math.nan if value is None else float(value)
            usable = not isinstance(value, str | bytes) and not math.isinf(reward)
        except (TypeError, ValueError, OverflowError):
            usable = False
        if not usable:
            raise RewardError(
                f"Reward function {name!r} returned {value!r:.80} for completion {index} ({texts[index]!r:.80}). "
                "Return a finite number, or None to leave the completion unscored."
            )
        rewards.append(reward)
    return rewards
