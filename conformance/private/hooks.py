"""Listening to an object's methods, until a stack is closed."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any
from unittest.mock import patch

Hook = Callable[..., Any]


def around(stack: ExitStack, owner: object, name: str, hook: Hook) -> None:
    """`hook` is called in the method's place, with the method first. One that `owner` lacks is passed over."""
    if method := getattr(owner, name, None):
        stack.enter_context(patch.object(owner, name, wraps(method)(lambda *args, **kw: hook(method, *args, **kw))))


def before(stack: ExitStack, owner: object, name: str, hook: Hook) -> None:
    """`hook` gets the arguments of each call."""

    def hooked(method: Hook, /, *args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return method(*args, **kwargs)

    around(stack, owner, name, hooked)


def after(stack: ExitStack, owner: object, name: str, hook: Hook) -> None:
    """`hook` gets the result of each call, and then its arguments."""

    def hooked(method: Hook, /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        hook(result, *args, **kwargs)
        return result

    around(stack, owner, name, hooked)
