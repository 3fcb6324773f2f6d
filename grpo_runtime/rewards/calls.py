"""One call of a reward function, which may be async."""

import asyncio
import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from threading import Thread
from typing import Any

from .isolation import isolated
from .state import pickling_error, state_owner


@dataclass
class Call:
    arguments: dict[str, Any]
    result: Any = None
    error: BaseException | None = None
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)
    state: Any = None  # Of a reward object in another process: to start from, and then as the call has left it
    carries_state: bool = False
    state_error: str | None = None  # Why the state could not come back

    def start(self, func: Callable[..., Any]) -> "Call":
        with isolated():
            try:
                self.result = func(**self.arguments | {"log_metric": self.log_metric, "log_extra": self.log_extra})
            except (Exception, SystemExit) as error:
                self.error = error
        return self

    async def finish(self) -> None:
        try:
            self.result = await self.result
        except (Exception, SystemExit) as error:
            self.error = error

    def log_metric(self, name: str, value: float) -> None:
        self.metrics.append((name, float(value)))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.extras[column] = list(values)


class Loop:
    """One for the run, since clients bind to it, and in a thread, since a notebook already runs its own."""

    loop: asyncio.AbstractEventLoop | None = None

    def start(self) -> asyncio.AbstractEventLoop:
        if not self.loop:
            self.loop = asyncio.new_event_loop()
            Thread(target=self.loop.run_forever, daemon=True).start()
        return self.loop

    def finish(self, calls: list[Call]) -> None:
        if pending := [call for call in calls if inspect.isawaitable(call.result)]:
            with isolated(), ExitStack() as stack:
                futures = [asyncio.run_coroutine_threadsafe(call.finish(), self.start()) for call in pending]
                for future in futures:
                    stack.callback(future.cancel)  # After a signal, it must not run on while the run is saved.
                for future in futures:
                    future.result()


def takes_keyword(func: Callable[..., Any], name: str, by_name: bool) -> bool:
    """With `by_name`, `**kwargs` does not count."""
    try:
        signature = inspect.signature(func)
        signature.bind_partial(**{name: None})
    except (TypeError, ValueError):  # The latter if it is compiled code that shows no signature
        return False
    return name in signature.parameters or not by_name


def call_and_wait(func: Callable[..., Any], loop: Loop, call: Call) -> Call:
    """For another process, which gets back only what can be pickled."""
    if call.carries_state:
        state_owner(func).load_state_dict(call.state)
    loop.finish([call.start(func)])
    if call.error:
        raise call.error
    if call.carries_state:
        state = state_owner(func).state_dict()
        call.state_error = pickling_error(state)
        call.state = None if call.state_error else state
    call.arguments = dict.fromkeys(call.arguments)
    return call
