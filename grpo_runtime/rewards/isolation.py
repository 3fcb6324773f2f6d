"""Keeping a reward function from changing the directory or the grad mode of the run, or swallowing its signals."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch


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
