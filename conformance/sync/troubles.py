"""What can go wrong with a server. Each trouble is a method that answers calls, from its scenario's moment on."""

import json
import shutil
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from threading import Event
from typing import Any

from safetensors.torch import load_file, save_file

from scenarios.kinds import Trouble
from scenarios.vocabulary import SMALL

from ..models import new_folder
from .remote import Reply

COMPLETIONS, RELOAD = "/v1/completions", "/collective_rpc"
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
IN_DEV_MODE = (RELOAD, "/reset_prefix_cache", "/server_info", "/update_weight_version", "/weight_info")
NOT_FOUND = Reply(404, {"detail": "Not Found"})
CALLS_WHILE_DOWN, TIMEOUTS_TO_HANG = 3, 3


@dataclass
class Troubles:
    engine: Any
    record: Any
    trouble: Trouble | None
    first_weights: str
    other_weights: str
    request_timeout: float
    has_begun: bool = False
    has_struck: bool = False
    was_waited_for: bool = False  # For longer than the subject's time limit
    is_over: Event = field(default_factory=Event)

    def __post_init__(self) -> None:
        self.turns, self.calls_down, self.asked_again = count(), 0, Event()
        self.last_adapter: Path | None = None

    def restart(self, weights: str = "") -> None:
        self.engine.start_on(weights or self.first_weights)
        self.record.loaded.clear()
        self.record.adapters.clear()

    def answer(self, path: str, body: Any) -> Reply | None:
        if self.calls_down:
            self.calls_down -= 1
            return None
        if self.trouble and self.record.rollouts >= self.trouble.after_rollouts:
            self.has_begun = True
        return (getattr(self, self.trouble.name) if self.trouble and self.has_begun else self.well)(path, body)

    def well(self, path: str, body: Any) -> Reply:
        reply = self.engine.answer(path, body)
        if reply.status == 200:
            self.record.note(path, body, reply.content)
            if path == LOAD and not self.has_begun:
                self.last_adapter = shutil.copytree(body["lora_path"], new_folder(), dirs_exist_ok=True)
        return reply

    def strikes(self, is_the_moment: bool = True, once: bool = False) -> bool:
        strikes = is_the_moment and not (once and next(self.turns))
        self.has_struck |= strikes
        return strikes

    # A run must survive these.

    def late(self, path: str, body: Any) -> Reply | None:
        if self.strikes(once=True):
            self.calls_down = 2 * CALLS_WHILE_DOWN
            return None
        return self.well(path, body)

    def killed_in_a_sync(self, path: str, body: Any) -> Reply | None:
        if self.strikes(path in (LOAD, RELOAD), once=True):
            self.restart()
            self.calls_down = CALLS_WHILE_DOWN
            return None
        return self.well(path, body)

    def restarted(self, path: str, body: Any) -> Reply:
        """Between a sync and its rollout, with no call lost."""
        if self.strikes(self.record.is_rollout(path, body), once=True):
            self.restart()
            self.asked_again.set()
        elif self.has_struck:
            self.asked_again.wait()  # The rollout's other requests come at the same time.
        return self.well(path, body)

    def slow(self, path: str, body: Any) -> Reply | None:
        if self.strikes(self.record.is_rollout(path, body), once=True):
            self.hanging = body["prompt"]
            if self.asked_again.wait(TIMEOUTS_TO_HANG * self.request_timeout) or self.is_over.is_set():
                return None
            self.was_waited_for = True
        elif path == COMPLETIONS and body["prompt"] == getattr(self, "hanging", None):
            self.asked_again.set()
        return self.well(path, body)

    def malformed(self, path: str, body: Any) -> Reply:
        """The first reply of each of three rollouts is wrong, each in its own way."""
        is_first = self.record.is_rollout(path, body) and next(self.turns) % (self.record.per_rollout + 1) == 0
        if not self.strikes(is_first):
            return self.well(path, body)
        status, content = self.engine.answer(path, body)
        self.spoilt = getattr(self, "spoilt", 0) + 1
        if self.spoilt == 1:
            content["choices"].pop()
        elif self.spoilt == 2:
            content["choices"][0]["token_ids"][0] = SMALL
        else:
            content = json.dumps(content)[:-40]
        return Reply(status, content)

    def without_adapters(self, path: str, body: Any) -> Reply:
        return NOT_FOUND if self.strikes(path in (LOAD, UNLOAD)) else self.well(path, body)

    # And must stop on these.

    def without_dev_mode(self, path: str, body: Any) -> Reply:
        return NOT_FOUND if self.strikes(path.startswith(IN_DEV_MODE)) else self.well(path, body)

    def gone(self, path: str, body: Any) -> Reply | None:
        """At the next sync, for good."""
        return None if self.strikes(self.has_struck or path in (LOAD, RELOAD)) else self.well(path, body)

    def deaf(self, path: str, body: Any) -> Reply:
        """It accepts new weights, and keeps those that it has."""
        if self.strikes(path == RELOAD):
            return Reply(200, {})
        if self.strikes(path == LOAD):
            self.last_adapter = self.last_adapter or shutil.copytree(
                body["lora_path"], new_folder(), dirs_exist_ok=True
            )
            body = body | {"lora_path": str(self.last_adapter)}
        return self.well(path, body)

    def half_deaf(self, path: str, body: Any) -> Reply:
        """One module of each adapter binds to nothing."""
        if self.strikes(path == LOAD):
            folder = Path(shutil.copytree(body["lora_path"], new_folder(), dirs_exist_ok=True))
            tensors = load_file(Path(body["lora_path"], "adapter_model.safetensors"))
            tensors[max(name for name in tensors if "lora_B" in name)].zero_()
            save_file(tensors, folder / "adapter_model.safetensors")
            body = body | {"lora_path": str(folder)}
        return self.well(path, body)

    def another_model(self, path: str, body: Any) -> Reply:
        if self.strikes(once=True):
            self.restart(self.other_weights)
        return self.well(path, body)

    def another_tokenizer(self, path: str, body: Any) -> Reply:
        self.strikes()
        if path == "/detokenize":
            body = body | {"tokens": [(token + 1) % SMALL for token in body["tokens"]]}
        reply = self.well(path, body)
        if path == "/tokenize" and reply.status == 200:
            reply.content["tokens"] = [(token - 1) % SMALL for token in reply.content["tokens"]]
        return reply

    def raw_log_probs(self, path: str, body: Any) -> Reply:
        """As under vLLM's default --logprobs-mode: those from before the temperature and the filters."""
        reply = self.well(path, body)
        if self.strikes(path == COMPLETIONS and reply.status == 200):
            for choice in reply.content["choices"]:
                tokens = choice["token_ids"]
                again = {"model": body["model"], "prompt": choice["prompt_token_ids"] + tokens, "max_tokens": 1}
                scored = self.engine.answer(path, again | {"prompt_logprobs": 0}).content["choices"][0]
                places = zip(tokens, scored["prompt_logprobs"][-len(tokens) :], strict=True)
                choice["logprobs"]["token_logprobs"] = [place[str(token)]["logprob"] for token, place in places]
        return reply
