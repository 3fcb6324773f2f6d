"""Changing what some modules do for the length of a call, so that the model stays an ordinary one outside it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch


@contextmanager
def forwards_replaced(forwards: Mapping[torch.nn.Module, Callable[..., Any]]) -> Iterator[None]:
    patched_before = [vars(module).get("forward") for module in forwards]
    for module, forward in forwards.items():
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for module, before in zip(forwards, patched_before, strict=True):
            del vars(module)["forward"]
            if before:
                vars(module)["forward"] = before


def forwards_wrapped(modules: Sequence[torch.nn.Module], wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
    """`wrapper` takes a module's `forward`, and then its arguments."""
    return forwards_replaced({module: partial(wrapper, module.forward) for module in modules})
