"""The server, held to one version of the policy at a time. A version's files stay, so that it can be loaded again."""

import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import torch

from .client import Client, EngineError, Refused, RetryableError
from .protocol import NEUTRAL, Completion, Request, completions_in, probe_request, probed, reading
from .weight_files import remove_versions

T = TypeVar("T")
PREFIX = "grpo-"  # Of the name of every version, whichever run made it
ATTEMPTS, CONCURRENT_REQUESTS, SECONDS_TO_LEAVE = 4, 128, 5
DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.bfloat16, torch.float16)}
LOGPROBS_FLAG = "--logprobs-mode processed_logprobs"
PATH_NOT_FOUND = ("No adapter found", "Repo id must be", "Cannot find any model weights", "Permission denied")


@dataclass
class Version:
    folder: Path  # Its name is the version's.
    is_adapter: bool
    probe: list[int]
    log_probs: list[float]  # Of the probe, by the trainer
    limit: float  # On the mean gap between those and the server's
    fault: str  # What a wider gap means


class Engine:
    def __init__(self, client: Client, run_prefix: str, vocabulary: int) -> None:
        self.client, self.run_prefix, self.vocabulary = client, run_prefix, vocabulary
        self.version: Version | None = None
        self.is_loaded, self.is_processed = False, True
        self.base, self.gap = "", 0.0
        self.dtype: torch.dtype | None = None
        self.label: str | None = None  # The weight version that the server should report, if it reports one

    def connect(self, tokenizer: Any, stop_ids: list[int]) -> torch.dtype | None:
        """Gives the server's dtype, if it tells."""

        def look() -> None:
            self.base = self.models()[0]
            self.label = self.reported_label()
            if info := self.client.optional("/server_info?config_format=json"):
                with suppress(LookupError, TypeError):
                    self.dtype = DTYPES[info["vllm_config"]["model_config"]["dtype"]]
            self.check_tokenizer(tokenizer, stop_ids)

        if not self.client.is_up():
            print(f"Waiting up to {self.client.start_seconds:g} s for vLLM at {self.client.url}", flush=True)
            self.client.wait_until_up()
        self.retrying(look)
        return self.dtype

    def check_tokenizer(self, tokenizer: Any, stop_ids: list[int]) -> None:
        size = tokenizer.vocab_size  # Without added tokens, since a script may add one to pad with
        tokens = [*range(0, size, max(size // 256, 1)), size - 1, *stop_ids]
        with reading("/detokenize"):
            found = self.client.call("/detokenize", {"model": self.base, "tokens": tokens})["prompt"]
            is_same = "".join(found.split()) == "".join(tokenizer.decode(tokens).split())
        if not is_same:
            raise EngineError(
                f"{self.client.name} has another tokenizer than the trainer. It serves {self.base!r}. "
                "Start it on the model that is trained."
            )

    def switch_to(self, version: Version) -> float:
        """Gives the gap on the probe."""
        if version.is_adapter and (self.label or "").startswith(PREFIX):
            raise EngineError(
                f"{self.client.name} was told by an earlier run to reload its weights, so an adapter may sit on the "
                "wrong base. Restart it, or set vllm_sync='merged'."
            )
        self.version, self.is_loaded = version, False
        self.retrying(self.check_label)
        remove_versions(version.folder.parent, self.run_prefix, keep=version.folder.name)
        return self.gap

    def sample(self, requests: list[Request]) -> list[Completion]:
        done: dict[int, list[Completion]] = {}

        def one(index: int) -> list[Completion] | EngineError:
            request = requests[index] | {"model": self.model}
            try:
                return completions_in(self.complete(request), request, self.vocabulary)
            except EngineError as error:
                return error

        def the_rest() -> None:
            self.check_log_probs_suit(requests[0])
            waiting = [index for index in range(len(requests)) if index not in done]
            with ThreadPool(min(len(waiting), CONCURRENT_REQUESTS)) as pool:
                results = dict(zip(waiting, pool.map(one, waiting, chunksize=1), strict=True))
            self.check_label()  # Only now is it known which weights answered.
            done.update({index: found for index, found in results.items() if isinstance(found, list)})
            if errors := [found for found in results.values() if isinstance(found, EngineError)]:
                raise min(errors, key=lambda error: isinstance(error, RetryableError))

        self.retrying(the_rest)
        return [completion for index in range(len(requests)) for completion in done[index]]

    def leave(self) -> None:
        """One short try, as the server may be the reason for leaving."""
        version, self.version = self.version, None
        if version and version.is_adapter:
            with suppress(EngineError):
                self.client.call("/v1/unload_lora_adapter", {"lora_name": version.folder.name}, SECONDS_TO_LEAVE)

    def retrying(self, work: Callable[[], T]) -> T:
        """Every call is safe to repeat: a request is seeded, and a version never changes."""
        for attempt in range(1, ATTEMPTS + 1):
            try:
                if self.version and attempt > 1 and self.is_loaded:
                    self.is_loaded = self.still_has(self.version)
                if self.version and not self.is_loaded:
                    self.load(self.version)
                return work()
            except RetryableError as error:
                if attempt == ATTEMPTS:
                    raise EngineError(f"{error} That was the last of {ATTEMPTS} tries.") from None
                warnings.warn(f"{error} Trying again.", stacklevel=1)
                time.sleep(0.2 * attempt**2)
                self.client.wait_until_up(after=str(error))
        raise AssertionError

    def still_has(self, version: Version) -> bool:
        return version.folder.name in (self.models() if version.is_adapter else [self.reported_label()])

    def load(self, version: Version) -> None:
        try:
            (self.load_adapter if version.is_adapter else self.reload_weights)(version.folder)
        except Refused as refusal:
            if any(sign in str(refusal) for sign in PATH_NOT_FOUND):
                raise EngineError(
                    f"{self.client.name} cannot read {version.folder}. Set vllm_sync_dir to a folder that both hosts "
                    f"have at the same path, and that the server's user may read. {refusal}"
                ) from None
            raise
        self.verify(version)
        self.is_loaded = True

    def load_adapter(self, folder: Path) -> None:
        """vLLM keys its prefix cache by the adapter's name, so a new name leaves nothing to clear."""
        loaded = self.models()
        if folder.name not in loaded:
            try:
                self.client.call("/v1/load_lora_adapter", {"lora_name": folder.name, "lora_path": str(folder)})
            except Refused as refusal:
                flag = " Raise its --max-lora-rank." if "max_lora_rank" in str(refusal) else ""
                raise Refused(f"{refusal}{flag}") from None
        for name in loaded:
            if name.startswith(self.run_prefix) and name != folder.name:
                with suppress(Refused):  # It is gone already.
                    self.client.call("/v1/unload_lora_adapter", {"lora_name": name})

    def reload_weights(self, folder: Path) -> None:
        # The label goes first: a restart at any later moment resets it, and so is seen.
        self.client.call("/update_weight_version", {"new_version": folder.name})
        self.label = folder.name
        self.client.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        cleared = self.client.call("/reset_prefix_cache", {})
        if isinstance(cleared, dict) and not cleared.get("success"):
            raise RetryableError(f"{self.client.name} could not clear its prefix cache, as other requests are running.")

    def verify(self, version: Version) -> None:
        reply = self.complete(probe_request(version.probe) | {"model": self.model})
        found, is_processed = probed(reply, version.probe)
        self.is_processed &= is_processed
        self.gap = fmean(abs(one - other) for one, other in zip(found, version.log_probs, strict=True))
        if not self.gap <= version.limit:
            self.check_label()  # A restart is no reason to stop.
            flag = "" if self.is_processed else f" If it gives logits, start it with {LOGPROBS_FLAG}."
            raise EngineError(
                f"{self.client.name} {version.fault} Its log-probs for a fixed text are {self.gap:.3g} from the "
                f"trainer's on average, and the limit is {version.limit:.3g} (vllm_max_gap).{flag}"
            )

    def check_label(self) -> None:
        if self.label is None or (found := self.reported_label()) == self.label:
            return
        if (found or "").startswith(PREFIX) and not str(found).startswith(self.run_prefix):
            raise EngineError(f"{self.client.name} now holds another run's weights. Give each run its own server.")
        if self.version and self.version.is_adapter:
            self.label = found
        self.is_loaded = False
        raise RetryableError(f"{self.client.name} has lost the weights that it was sent, as after a restart.")

    def check_log_probs_suit(self, request: Request) -> None:
        changed = [f"{name}={request[name]}" for name in NEUTRAL if request[name] != NEUTRAL[name]]
        if changed and not self.is_processed:
            raise EngineError(
                f"{self.client.name} gives log-probs from before {' and '.join(changed)}, which are not the ones that "
                f"it samples with. Start it with {LOGPROBS_FLAG}."
            )

    @property
    def model(self) -> str:
        if self.version is None:
            raise EngineError("The run has left the server.")
        return self.version.folder.name if self.version.is_adapter else self.base

    def complete(self, request: Request) -> Any:
        try:
            return self.client.call("/v1/completions", request)
        except Refused as refusal:
            if "max_model_len" in str(refusal) or "context length" in str(refusal):
                raise Refused(f"{refusal} Raise its --max-model-len, or lower max_completion_length.") from None
            raise

    def models(self) -> list[str]:
        """The base comes first, and the adapters last."""
        with reading("list of models"):
            first, *others = (str(card["id"]) for card in self.client.call("/v1/models")["data"])
        return [first, *others]

    def reported_label(self) -> str | None:
        with reading("/weight_info"):
            return (info := self.client.optional("/weight_info")) and str(info["weight_version"])
