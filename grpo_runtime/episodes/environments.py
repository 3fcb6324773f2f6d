"""What each episode is given: its tools, its environment, and the prompt that the environment completes."""

import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

from transformers.utils import get_json_schema

from ..data import is_stream, is_text_parts, text_of
from ..options import GRPOOptions, Options, is_grpo
from ..rewards.calls import Loop
from ..rewards.copying import copy_data
from .threads import needs_main_thread
from .tools import Tool, ToolError, ToolRunner, check_is_text

Row = dict[str, Any]

NOT_TOOLS = ("reset", "get_reward")
EMPTY_TURN = {"role": "user", "content": ""}
NO_PROMPT = [EMPTY_TURN | {"is_placeholder": True}]  # In a row that has none, whose `reset` is then given none


@dataclass
class Task:
    """One episode, before it is sampled."""

    row: Row  # As the rewards get it: with the whole prompt, and any environment under "environments"
    tools: dict[str, Tool]
    schemas: list[dict[str, Any]]  # Of those, for the chat template


class Environments:
    """Without a factory, every episode has the same tools and no state."""

    def __init__(self, tools: Any, factory: Any, config: Options) -> None:
        self.tools, self.config = checked_tools(tools), cast(GRPOOptions, config)
        self.is_by_name = isinstance(factory, Mapping)
        self.factories = dict(factory) if self.is_by_name else {None: factory} if factory is not None else {}
        check_options(config, bool(self.factories))
        # Built once and reset often, since one may hold a browser or a container
        self.pools = {name: [self.build(name)] for name in self.factories}
        self.schemas = {
            name: list(map(schema_of, self.tools_of(pool[0]))) for name, pool in (self.pools or {None: [None]}).items()
        }
        self.in_use: list[Any] | None = None

    @property
    def has_tools(self) -> bool:
        return any(self.schemas.values())

    def build(self, name: str | None) -> Any:
        if not callable(factory := self.factories[name]):
            raise ValueError(
                f"environment_factory must be a class or a function that builds an environment, not {factory!r:.80}."
            )
        if not callable(getattr(environment := factory(), "reset", None)):
            raise ValueError(f"The environment {type(environment).__name__} has no method `reset`.")
        return environment

    def tools_of(self, environment: Any) -> list[Tool]:
        methods = inspect.getmembers(type(environment), inspect.isfunction)  # An instance would run its properties.
        names = [name for name, _ in methods if name not in NOT_TOOLS and not name.startswith("_")]
        return [*self.tools, *(getattr(environment, name) for name in names)]

    def reward_funcs(self) -> list[Callable[..., Any]]:
        classes = dict.fromkeys(type(pool[0]) for pool in self.pools.values())
        return [reward_of(cls) for cls in classes if hasattr(cls, "get_reward")]

    def runner(self, loop: Loop) -> ToolRunner:
        return ToolRunner(self.config, loop, self.config.parallel_tools and self.suit_threads)

    @cached_property
    def suit_threads(self) -> bool:
        """Asked after `begin`, as `reset` may open what a tool uses."""
        firsts = [pool[0] for pool in self.pools.values()] or [None]
        for tool in (tool for each in firsts for tool in self.tools_of(each)):
            if not inspect.iscoroutinefunction(tool) and (hazard := needs_main_thread(tool)):
                warnings.warn(
                    f"The tool {tool.__name__!r} uses {hazard}, so the tools are called in turn in the main thread, "
                    "where sampling waits for them. parallel_tools=False confirms this.",
                    stacklevel=1,
                )
                return False
        return True

    def training_set(self, dataset: Any, prompts_per_rollout: int) -> Any:
        """An environment that makes its own problems needs none."""
        if dataset is not None or not self.factories:
            return self.with_prompts(dataset)
        if self.is_by_name:
            raise ValueError("A dict of environments needs a train_dataset whose column 'environment' names one.")
        if self.config.max_steps < 1:
            raise ValueError("With no train_dataset there are no epochs to count. Set max_steps.")
        return [{"prompt": [EMPTY_TURN]}] * prompts_per_rollout

    def with_prompts(self, dataset: Any) -> Any:
        """A row needs no prompt if `reset` gives all of it."""
        if isinstance(dataset, dict):
            return {name: self.with_prompts(each) for name, each in dataset.items()}
        first = next(iter(dataset), None) if self.factories and dataset is not None else None
        if not isinstance(first, dict) or "prompt" in first:
            return dataset
        if is_stream(dataset):
            return dataset.map(lambda _: {"prompt": NO_PROMPT})
        return [row | {"prompt": NO_PROMPT} for row in dataset]

    def schemas_for(self, row: Row) -> list[dict[str, Any]]:
        if self.has_tools and isinstance(row["prompt"], str):
            raise ValueError(f"Tools need chats, and this prompt is plain text: {row['prompt']!r:.80}.")
        return self.schemas[self.name_in(row)]

    def name_in(self, row: Row) -> str | None:
        if self.is_by_name and (name := row.get("environment")) not in self.factories:
            raise ValueError(f"A row has environment={name!r}, and environment_factory has {list(self.factories)}.")
        return row["environment"] if self.is_by_name else None

    def begin(self, rows: list[Row]) -> list[Task]:
        """`rows` has one for each episode, and each gets an environment to itself."""
        tasks, taken = [], Counter[str | None]()
        for row in rows:
            schemas, name, environment = self.schemas_for(row), self.name_in(row), None
            if self.factories:
                if taken[name] == len(self.pools[name]):
                    self.pools[name].append(self.build(name))
                environment = self.pools[name][taken[name]]
                taken[name] += 1
                row = row | {"prompt": self.reset(environment, row), "environments": environment}
            tasks.append(Task(row, {tool.__name__: tool for tool in self.tools_of(environment)}, schemas))
        self.in_use = [task.row["environments"] for task in tasks] if self.factories else None
        return tasks

    def reset(self, environment: Any, row: Row) -> Any:
        """Gives the prompt, with what `reset` has returned at the end of its last message."""
        source, is_placeholder = f"{type(environment).__name__}.reset", row["prompt"] == NO_PROMPT
        left_out = ["environment"] * self.is_by_name + ["prompt"] * is_placeholder
        try:
            observation = environment.reset(**{name: copy_data(row[name]) for name in row if name not in left_out})
        except Exception as error:
            raise ToolError(f"{source} raised {type(error).__name__}: {error}") from error
        check_is_text(observation, source)
        if is_text_parts(observation):
            observation = text_of(observation)
        if not isinstance(observation, str | None):
            raise ToolError(f"{source} must return text or None, and not {observation!r:.80}.")
        prompt = [EMPTY_TURN] if is_placeholder else row["prompt"]
        if isinstance(prompt, str):
            return prompt + (observation or "")
        content = prompt[-1]["content"]
        added: Any = observation if isinstance(content, str) else [{"type": "text", "text": observation}]
        return [*prompt[:-1], prompt[-1] | {"content": content + added}] if observation else prompt


def environments_of(tools: Any, factory: Any, config: Options, rollout_func: object) -> Environments | None:
    if not tools and factory is None:
        return None
    if rollout_func:
        raise ValueError("A rollout_func makes whole episodes itself. Pass it, or tools and environment_factory.")
    return Environments(tools, factory, config)


def check_options(config: Options, has_environments: bool) -> None:
    if not is_grpo(config):
        raise ValueError("tools and environment_factory are for GRPO, and not for RLOO.")
    if has_environments and config.reward_timeout:
        raise ValueError("reward_timeout runs the rewards in other processes, which have no environments. Unset it.")
    if getattr(config, "vllm_overlap", False):
        raise ValueError("vllm_overlap cannot sample an episode ahead, as its tools have yet to run. Unset it.")


def checked_tools(tools: Any) -> list[Tool]:
    if not isinstance(tools or [], list | tuple) or not all(map(inspect.isroutine, tools or [])):
        raise ValueError(f"tools must be a list of functions, not {tools!r:.200}.")
    return list(tools or [])


def schema_of(tool: Tool) -> dict[str, Any]:
    try:
        return get_json_schema(tool)
    except Exception as error:
        raise ValueError(
            f"The tool {tool.__name__!r} needs type hints, and a docstring that describes each of its arguments under "
            f"'Args:'. A method of an environment is no tool if its name begins with '_'. {error}"
        ) from error


def reward_of(cls: Any) -> Callable[..., Any]:
    """Named after the class. It scores the episodes of that class alone, and not those of a subclass."""

    def reward(environments: list[Any], **_: Any) -> list[Any]:
        return [each.get_reward() if type(each) is cls else None for each in environments]

    async def awaited(environments: list[Any], **_: Any) -> list[Any]:
        return [await each.get_reward() if type(each) is cls else None for each in environments]

    func = awaited if inspect.iscoroutinefunction(cls.get_reward) else reward
    func.__name__ = cls.__name__
    return func
