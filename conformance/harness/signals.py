"""Catching the signals that ask a command to end, so that it can still report."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextmanager
def signals_caught(on_signal: Callable[[str], None]) -> Iterator[None]:
    """`on_signal` is given the signal's name. One that is ignored, as under nohup, stays so."""
    before = {}
    if threading.current_thread() is threading.main_thread():
        for each in ENDING:
            if signal.getsignal(each) in (signal.SIG_DFL, signal.default_int_handler):
                before[each] = signal.signal(each, lambda number, _: on_signal(signal.Signals(number).name))
    try:
        yield
    finally:
        for each, handler in before.items():
            signal.signal(each, handler)
