"""Keeping what a reward function does from reaching the run: its edits, its directory, and the signals it catches."""

import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from copy import copy, deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch


def copy_data(value: Any) -> Any:
    """Containers and arrays are copied at every depth. Any other object is shared: it may be a client or a sandbox."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | set | bytearray):
        return deepcopy(value) if isinstance(value, np.ndarray) else copy(value)
    if isinstance(value, dict | list | deque):
        duplicate: Any = copy(value)  # Of the same class, with a defaultdict's factory or a deque's limit
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (new := copy_data(item)) is not item:
                duplicate[key] = new
        return duplicate
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", tuple)(map(copy_data, value))
    return value


@contextmanager
def isolated() -> Iterator[None]:
    """Around a user's code. The working directory and the grad mode are put back, and no signal is swallowed."""
    with chdir(Path.cwd()), torch.set_grad_enabled(torch.is_grad_enabled()), signals_delivered():
        yield


@contextmanager
def signals_delivered() -> Iterator[None]:
    """What a handler raises is raised again at the end, as a bare `except:` may have made fallback values of it."""
    raised: list[BaseException] = []

    def deliver(handler: Callable[..., Any], *arguments: Any) -> None:
        try:
            handler(*arguments)
        except BaseException as error:
            raised.append(error)
            raise

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: handler for number in numbers if callable(handler := signal.getsignal(number))}
    try:
        for number, handler in handlers.items():
            signal.signal(number, partial(deliver, handler))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if raised:
            raise raised[0]
