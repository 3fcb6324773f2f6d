"""Changing what some modules do for the length of a call, so that the model stays an ordinary one outside it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


@contextmanager
def forwards_wrapped(modules: Sequence[torch.nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    """`wrapper` takes a module's `forward`, and then its arguments."""
    patched_before = [vars(module).get("forward") for module in modules]
    for module in modules:
        module.forward = partial(wrapper, module.forward)
    try:
        yield
    finally:
        for module, before in zip(modules, patched_before, strict=True):
            del module.forward
            if before:
                module.forward = before
