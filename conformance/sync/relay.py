"""The server that a subject talks to. It passes each call on, through the scenario's trouble, and keeps a record."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from typing import Any

from scenarios.kinds import Model, Run, Trouble
from scenarios.recordings import Tokens
from scenarios.runs import SERVED

from ..models import build_model, build_tokenizer, new_folder
from .remote import URL_VARIABLE, Remote, Reply
from .standin import StandIn
from .troubles import COMPLETIONS, LOAD, RELOAD, UNLOAD, Troubles

Answer = Callable[[str, Any], Reply | None]  # None drops the connection.


@dataclass
class Record:
    prompts: set[Tokens]  # Of the dataset. Any other is the subject's own check of the server.
    per_rollout: int
    # For each prompt and completion, as the engine last gave them
    log_probs: dict[tuple[Tokens, Tokens], tuple[float, ...]] = field(default_factory=dict)
    adapters: list[str] = field(default_factory=list)  # Each name, as often as it was loaded
    loaded: set[str] = field(default_factory=set)
    folders: set[Path] = field(default_factory=set)
    reloads: int = 0
    most_loaded: int = 0
    most_folders: int = 0

    @property
    def rollouts(self) -> int:
        return len({prompt for prompt, _ in self.log_probs}) // self.per_rollout

    def is_rollout(self, path: str, body: Any) -> bool:
        prompt = body.get("prompt") if path == COMPLETIONS and isinstance(body, dict) else None
        first = prompt[0] if prompt and isinstance(prompt[0], list) else prompt
        return bool(first) and tuple(first or ()) in self.prompts

    def note(self, path: str, body: Any, content: Any) -> None:
        if path == LOAD:
            self.adapters.append(body["lora_name"])
            self.loaded.add(body["lora_name"])
            self.folders.add(Path(body["lora_path"]))
        elif path == UNLOAD:
            self.loaded.discard(body["lora_name"])
        elif path == RELOAD:
            self.reloads += 1
            self.folders |= {Path(each) for each in body.get("kwargs", {}).values() if isinstance(each, str)}
        elif self.is_rollout(path, body):
            self.most_loaded = max(self.most_loaded, len(self.loaded))
            self.most_folders = max(self.most_folders, sum(folder.exists() for folder in set(self.folders)))
            for choice in content["choices"]:
                if choice.get("token_ids") and choice.get("logprobs"):
                    key = tuple(choice["prompt_token_ids"]), tuple(choice["token_ids"])
                    self.log_probs[key] = tuple(choice["logprobs"]["token_logprobs"])


@contextmanager
def listening(answer: Answer) -> Iterator[str]:
    """Gives the URL, which is on loopback."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            self.reply(answer(self.path, None))

        def do_POST(self) -> None:
            self.reply(answer(self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")))

        def reply(self, reply: Reply | None) -> None:
            if reply:
                text = (reply.content if isinstance(reply.content, str) else json.dumps(reply.content)).encode()
                with suppress(OSError):  # The subject has stopped waiting.
                    self.send_response(reply.status)
                    self.send_header("Content-Length", str(len(text)))
                    self.end_headers()
                    self.wfile.write(text)

        def log_message(self, *_: Any) -> None:
            """The record is the log."""

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@cache
def weights_to_serve(spec: Model, scale: float = 1) -> str:
    """The base of a model, with its head apart from its embedding, as the served model has them."""
    model, folder = build_model(SERVED), new_folder()
    model.load_state_dict({name: scale * each for name, each in build_model(spec).state_dict().items()})
    model.save_pretrained(folder)
    return str(folder)


def open_engine() -> StandIn | Remote:
    url = os.environ.get(URL_VARIABLE)
    return Remote(url) if url else StandIn(build_model(SERVED), build_tokenizer())


@contextmanager
def served(run: Run, trouble: Trouble | None = None) -> Iterator[tuple[Run, Troubles]]:
    """Gives the run with the relay's URL."""
    options = run.plainly().options
    prompts = run.recording.prompts(options["num_generations"], options["max_completion_length"])
    per_rollout = options["per_device_train_batch_size"] * options["gradient_accumulation_steps"]
    record = Record({prompt.ids for prompt in prompts}, per_rollout // options["num_generations"])
    weights = weights_to_serve(run.model), weights_to_serve(run.model, 0.9)
    troubles = Troubles(open_engine(), record, trouble, *weights, run.options.get("vllm_request_timeout", 0))
    troubles.restart()
    with listening(troubles.answer) as url:
        try:
            yield run.but(vllm_server_base_url=url), troubles
        finally:
            troubles.is_over.set()


def served_if_needed(run: Run) -> AbstractContextManager[tuple[Run, Troubles | None]]:
    return served(run) if "vllm" in run.needs else nullcontext((run, None))
