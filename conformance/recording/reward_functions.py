"""Listening to a trainer that calls the functions in its list `reward_funcs` by itself."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest.mock import patch

from torch import nn

from ..trace.format import Rewarded
from .notes import Notes, set_values


def watch_functions(stack: ExitStack, trainer: Any, names: list[str], notes: Notes) -> None:
    funcs = zip(names, trainer.reward_funcs, strict=True)
    watched = [func if isinstance(func, nn.Module) else noted(name, func, notes) for name, func in funcs]
    stack.enter_context(patch.object(trainer, "reward_funcs", watched))


def noted(name: str, func: Any, notes: Notes) -> Any:
    def ended(entries: list[Rewarded], result: Any) -> Any:
        result = list(result) if isinstance(result, Iterator) else result
        notes.safely(set_values)(entries, result)
        return result

    def call(*args: Any, **arguments: Any) -> Any:
        entries = notes.safely(notes.given_to_reward)(name, func, arguments)
        return ended(entries, func(*args, **arguments))

    async def call_async(*args: Any, **arguments: Any) -> Any:
        entries = notes.safely(notes.given_to_reward)(name, func, arguments)
        return ended(entries, await func(*args, **arguments))

    is_async = any(map(inspect.iscoroutinefunction, (func, type(getattr(func, "func", func)).__call__)))
    return wraps(func)(call_async if is_async else call)
