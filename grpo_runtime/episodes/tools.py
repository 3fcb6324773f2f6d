"""Running the tool calls of many episodes side by side."""

import asyncio
import inspect
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any

from ..options import GRPOOptions
from ..rewards.calls import Loop
from .threads import WRONG_THREAD, process_state

Tool = Callable[..., Any]
Message = dict[str, Any]

POLL_SECONDS = 0.1
IN_TURN = "Set parallel_tools=False, which calls the tools in turn in the main thread."


class ToolError(RuntimeError):
    """A tool or an environment has done something that the run cannot go on from."""


@dataclass
class Turn:
    """The calls that the model has made in one turn, and what came of them."""

    episode: int
    tools: Mapping[str, Tool]
    calls: list[Message]
    messages: list[Message] = field(default_factory=list)
    failures: int = 0
    awaited: tuple[str, float] | None = None  # The tool that is running in another thread, and since when


@dataclass
class ToolRunner:
    """For one rollout. Each turn gets a thread, in which its calls are made in order."""

    config: GRPOOptions
    loop: Loop
    is_parallel: bool  # Or plain functions are called in the main thread
    running: dict[int, Turn] = field(default_factory=dict)
    done: list[Turn] = field(default_factory=list)
    # What the turns' threads ask the main thread to do
    requests: SimpleQueue[Callable[[], object]] = field(default_factory=SimpleQueue)
    shared: dict[str, Any] = field(default_factory=process_state)

    @property
    def is_idle(self) -> bool:
        return not (self.running or self.done)

    def submit(self, turn: Turn) -> None:
        self.running[turn.episode] = turn
        self.loop.start()
        Thread(target=self.run, args=(turn,), daemon=True).start()  # An executor would not exit with a tool that hangs.
        while self.running and not self.is_parallel:
            self.serve(POLL_SECONDS)

    def take_finished(self, patience: float) -> list[Turn]:
        """The turns whose tools have all returned, after a wait of at most `patience` seconds for the others."""
        deadline = time.monotonic() + patience
        self.serve(0)
        while self.running and (left := deadline - time.monotonic()) > 0:
            self.serve(min(left, POLL_SECONDS))
        done, self.done = self.done, []
        return sorted(done, key=lambda turn: turn.episode)

    def serve(self, seconds: float) -> None:
        while True:
            try:
                request = self.requests.get(timeout=seconds)
            except Empty:
                break
            request()
            seconds = 0
        limit = self.config.tool_timeout
        for name, since in filter(None, [turn.awaited for turn in self.running.values()]):
            if limit and time.monotonic() - since > limit:
                raise ToolError(
                    f"The tool {name!r} has not returned in {limit:g} s. Raise tool_timeout, or give the tool a limit "
                    "of its own: what it raises is then shown to the model."
                )

    # The rest runs in a turn's own thread.

    def run(self, turn: Turn) -> None:
        try:
            started = [self.start(turn, call) for call in turn.calls]  # So a turn's async tools run together.
            turn.messages = [self.message(turn, name, outcome) for name, outcome in started]
        except BaseException as error:
            self.requests.put(failed(error).result)
        else:
            self.requests.put(lambda: self.done.append(self.running.pop(turn.episode)))

    def start(self, turn: Turn, call: Message) -> tuple[str, Future[Any]]:
        if call.get("type") != "function":
            return call.get("name", "unknown"), failed(ValueError(f"Unsupported tool call type: {call.get('type')}"))
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        if name not in turn.tools:
            return name, failed(ValueError(f"Tool {name} not found."))

        def work() -> Any:
            return turn.tools[name](**arguments)

        outcome = self.here_or_on_main_thread(turn, name, work)
        if not outcome.exception() and inspect.iscoroutine(outcome.result()):
            return name, asyncio.run_coroutine_threadsafe(outcome.result(), self.loop.start())
        return name, outcome

    def here_or_on_main_thread(self, turn: Turn, name: str, work: Callable[[], Any]) -> Future[Any]:
        outcome = Future[Any]()
        if not self.is_parallel:
            self.requests.put(partial(settle, outcome, work))
            outcome.exception()
            return outcome
        turn.awaited = name, time.monotonic()
        settle(outcome, work)
        turn.awaited = None
        if refusal := WRONG_THREAD.search(str(outcome.exception() or outcome.result())):
            raise ToolError(f"The tool {name!r} does not work in a thread of its own: {refusal[0]}. {IN_TURN}")
        if changed := next((what for what, value in process_state().items() if value != self.shared[what]), None):
            sys.stdout, sys.stderr = self.shared["sys.stdout"], self.shared["sys.stderr"]  # Or this would go unseen.
            raise ToolError(f"While the tool {name!r} ran, {changed} was changed, which all threads share. {IN_TURN}")
        return outcome

    def message(self, turn: Turn, name: str, outcome: Future[Any]) -> Message:
        turn.awaited = name, time.monotonic()
        error = outcome.exception()
        turn.awaited = None
        turn.failures += error is not None
        result = {"error": str(error)} if error is not None else outcome.result()
        check_is_text(result, f"The tool {name!r}")
        # As in TRL, a list is taken for parts of a message, and it is up to the template what becomes of those.
        return {"role": "tool", "name": name, "content": result if isinstance(result, list) else str(result)}


def settle(outcome: Future[Any], work: Callable[[], Any]) -> None:
    try:
        outcome.set_result(work())
    except Exception as error:
        outcome.set_exception(error)


def failed(error: BaseException) -> Future[Any]:
    outcome = Future[Any]()
    outcome.set_exception(error)
    return outcome


def check_is_text(content: Any, source: str) -> None:
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type") in ("image", "video", "audio"):
            raise ToolError(f"{source} gave a part of the type {part['type']!r}, but only text is supported.")
