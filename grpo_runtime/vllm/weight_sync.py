"""A sampler that publishes the policy to the server before it asks for a rollout. Every rank makes the same calls."""

import random
import socket
import time
import uuid
import warnings
import zlib
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from torch import Tensor

from ..devices import device_type
from ..options import Options
from .client import Client, EngineError, Refused
from .options import server_url
from .own_server import OwnServer, server_flags, wants_own_server
from .protocol import Completion, Request, sampling_requests
from .rank_zero import RankZero
from .server_state import PREFIX, Engine, Version
from .weight_files import Adapter, remove_versions, write_adapter, write_weights

PROBE_TEXT = (
    "The train left the station at nine in the morning. It took 3 hours to reach the coast, "
    "so the children were able to swim in the sea before lunch."
)
PROBE_TOKENS = 32
# Limits on the mean gap in log-probs. The first two hold until the noise between the two sides has been measured.
FIRST_LIMIT_IN_FP32, FIRST_LIMIT_IN_16_BITS = 0.01, 0.25
TIMES_THE_NOISE, LEAST_LIMIT, FRACTION_OF_THE_TRIAL = 5, 1e-3, 0.02
LEAST_TRIAL = 1.0  # How far the trial update moves the log-probs

OTHER_MODEL = "does not compute the trainer's policy from the weights that it was sent."
OTHER_BASE = (
    "serves another model than the trainer's base, or ignores a part of the adapter. "
    "Start it on that model, or set vllm_sync='merged' to send every weight."
)
UNTIED = " The trainer's output head is no longer its embedding, so serve a copy of the model that has the two apart."
NO_TRIAL = "did not follow a large trial update, so it would train on stale weights, or on a part of them."
STALE = "is stale: it accepted the weights of step {step}, and does not compute with them."


class Policy(Protocol):
    """What a trainer offers of its model. Only rank 0 need be given tensors."""

    is_fp32: bool
    longest_probe: int

    @property
    def causal_lm(self) -> Any: ...

    def log_probs(self, tokens: list[int]) -> list[float]:
        """Of the tokens after the first, at a temperature of 1."""

    def beyond_an_adapter(self) -> str | None:
        """Why the policy is not its base and a plain LoRA adapter, if it is not."""

    def adapter(self) -> Adapter: ...

    def merged(self) -> Iterator[tuple[str, Tensor]]: ...

    def perturbed(self, fraction: float) -> AbstractContextManager[None]:
        """Inside this, each trainable weight has gone `fraction` of the way to seeded noise."""


class VllmSampler:
    def __init__(
        self, policy: Policy, rank_zero: RankZero, config: Options, tokenizer: Any, stop_ids: Collection[int]
    ) -> None:
        self.policy, self.rank_zero, self.config = policy, rank_zero, config
        self.tokenizer, self.stop_ids = tokenizer, stop_ids
        reason = policy.beyond_an_adapter()
        if reason and config.vllm_sync == "adapter":
            raise ValueError(f"vllm_sync='adapter' is not possible, as {reason}. Set it to 'auto'.")
        self.sends_adapter = not reason and config.vllm_sync != "merged"
        output_dir = Path(config.output_dir).resolve()
        self.root = Path(config.vllm_sync_dir or output_dir / "vllm-sync").expanduser().absolute()
        # The same after a crash, so that the next run removes what was left. Names are still never used twice.
        self.prefix = f"{PREFIX}{zlib.crc32(ascii((socket.gethostname(), output_dir)).encode()):08x}-"
        vocabulary = policy.causal_lm.config.get_text_config().vocab_size
        self.own_server = None
        if wants_own_server(config):
            flags = server_flags(
                config, policy.causal_lm, policy.is_fp32, self.sends_adapter, device_type(False) == "cuda"
            )
            self.own_server = OwnServer(config, flags)
        url = self.own_server.url if self.own_server else server_url(config)
        client = Client(url, config.vllm_server_timeout, config.vllm_request_timeout)
        self.engine = Engine(client, self.prefix, vocabulary)
        self.probe = probe_tokens(tokenizer, vocabulary)[: policy.longest_probe]
        self.limit: float | None = None  # Known once the channel is proved
        self.published: tuple[int, list[float]] | None = None  # The step, and the probe's log-probs then
        self.metrics: dict[str, float] = {}
        self.users = 0

    def __call__(self, prompt_ids: list[list[int]], seeds: list[int]) -> list[Completion]:
        """For a whole rollout, and not for one rank's shard of it."""
        requests = self.requests(prompt_ids, seeds)
        return self.rank_zero.run(lambda: self.engine.sample(requests))

    def requests(self, prompt_ids: list[list[int]], seeds: list[int]) -> list[Request]:
        return sampling_requests(prompt_ids, seeds, self.config, self.stop_ids)

    def turn_requests(self, prompt_ids: list[list[int]], seeds: list[int], lengths: list[int]) -> list[Request]:
        """One for each completion, so that its tokens do not depend on which others are ready with it."""
        triples = zip(prompt_ids, seeds, lengths, strict=True)
        return [self.requests([ids], [seed])[0] | {"max_tokens": length} for ids, seed, length in triples]

    def sync(self, step: int) -> None:
        if own_server := self.own_server:
            self.rank_zero.run(lambda: own_server.start(self.engine.client))
        if self.limit is None:
            self.prove_channel()
        started = time.perf_counter()
        log_probs = self.policy.log_probs(self.probe)
        if self.published != (step, log_probs):  # A callback or a checkpoint can change weights within a step.
            self.publish(str(step), log_probs, self.limit or 0, STALE.format(step=step))
            self.published = step, log_probs
        self.metrics = {"sampling/policy_version": step, "sampling/sync_time": time.perf_counter() - started}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """At the end the adapter is unloaded and the files are removed. Merged weights stay in the server."""
        self.users += 1
        try:
            yield
        finally:
            self.users -= 1
            if not self.users:
                self.leave()

    def leave(self) -> None:
        self.published = None
        if self.own_server:
            self.limit = None  # The next is another server.
        if self.rank_zero.is_rank_zero:
            self.engine.leave()
            if self.own_server:  # So that it leaves the GPU to whatever the script does next
                self.own_server.stop()
            remove_versions(self.root, self.prefix)
            if not self.config.vllm_sync_dir:
                with suppress(OSError):
                    self.root.rmdir()

    def prove_channel(self) -> None:
        """A real step moves log-probs by less than bf16's noise, so only a far larger one can show a stale engine."""
        dtype = self.rank_zero.run(lambda: self.engine.connect(self.tokenizer, sorted(self.stop_ids)))
        in_fp32, chosen = self.policy.is_fp32 and dtype == torch.float32, self.config.vllm_max_gap
        log_probs = self.policy.log_probs(self.probe)
        noise = self.first_publish(log_probs, chosen or (FIRST_LIMIT_IN_FP32 if in_fp32 else FIRST_LIMIT_IN_16_BITS))
        limit = chosen or max(TIMES_THE_NOISE * noise, LEAST_LIMIT)
        try:
            noise = max(noise, self.trial(log_probs, limit))
        except EngineError:
            if not self.sends_adapter and self.rank_zero.run(self.engine.client.is_up):
                with suppress(EngineError):  # So that the server is not left with the trial's weights
                    self.publish("start", log_probs, limit, OTHER_MODEL)
            raise
        self.limit = chosen or max(TIMES_THE_NOISE * noise, LEAST_LIMIT)

    def first_publish(self, log_probs: list[float], limit: float) -> float:
        if not self.sends_adapter:
            return self.publish("start", log_probs, limit, OTHER_MODEL + self.tying_hint())
        try:
            return self.publish("start", log_probs, limit, OTHER_BASE)
        except Refused as refusal:
            if self.config.vllm_sync == "adapter" or self.rank_zero.run(lambda: self.engine.label) is None:
                raise
            if self.rank_zero.is_rank_zero:
                warnings.warn(
                    f"{refusal} Until then, every weight is merged and sent. That is slower, and replaces the server's "
                    "weights until it is restarted. Set vllm_sync='adapter' to stop instead.",
                    stacklevel=2,
                )
        self.sends_adapter = False
        return self.first_publish(log_probs, limit)

    def trial(self, before: list[float], limit: float) -> float:
        """Gives the gap under the trial update. The next sync takes it back."""
        goal, fraction = max(LEAST_TRIAL, 2 * limit), 2**-10
        while True:
            with self.policy.perturbed(fraction):
                log_probs = self.policy.log_probs(self.probe)
                moved = fmean(abs(one - other) for one, other in zip(log_probs, before, strict=True))
                if not moved < goal or fraction == 1:
                    if not moved > 2 * limit:
                        warnings.warn(
                            f"No trial update moves log-probs by twice the limit of {limit:.3g}, so a stale vLLM "
                            "server may go unseen.",
                            stacklevel=2,
                        )
                    limit = max(limit, FRACTION_OF_THE_TRIAL * moved)
                    return self.publish("trial", log_probs, limit, NO_TRIAL + self.tying_hint())
            fraction = min(fraction * (4 if moved < goal / 8 else 1.5), 1)

    def tying_hint(self) -> str:
        model = self.policy.causal_lm
        head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
        is_adapted = any(type(each).__module__.startswith("peft.") for each in (head, embedding))
        return UNTIED if is_adapted and getattr(model.config, "tie_word_embeddings", False) else ""

    def publish(self, title: str, log_probs: list[float], limit: float, fault: str) -> float:
        """Gives the gap between the server and the trainer."""
        self.published, folder = None, self.root / f"{self.prefix}{title}-{uuid.uuid4().hex[:8]}"
        failure = self.write(folder)

        def switch() -> float:
            if failure:
                raise EngineError(f"The weights for vLLM could not be written to {folder} (vllm_sync_dir): {failure}")
            return self.engine.switch_to(Version(folder, self.sends_adapter, self.probe, log_probs, limit, fault))

        return self.rank_zero.run(switch)

    def write(self, folder: Path) -> Exception | None:
        adapter = self.policy.adapter() if self.sends_adapter else None
        weights = iter(()) if self.sends_adapter else self.policy.merged()
        failure = None
        try:
            if self.rank_zero.is_rank_zero and adapter:
                write_adapter(folder, adapter)
            elif self.rank_zero.is_rank_zero:
                write_weights(folder, weights, self.policy.causal_lm, self.engine.dtype)
        except (OSError, SafetensorError) as error:
            failure = error
        deque(weights, maxlen=0)  # Every rank takes part in gathering each tensor, also after a full disk.
        return failure


def probe_tokens(tokenizer: Any, vocabulary: int) -> list[int]:
    """Prose if the tokenizer has words for it, since a model is surer of prose, and so moves further from it."""
    with suppress(Exception):  # A toy tokenizer may have no unknown token.
        tokens = tokenizer(PROBE_TEXT)["input_ids"][:PROBE_TOKENS]
        if len(set(tokens)) > PROBE_TOKENS // 4:
            return tokens
    ordinary = sorted(set(range(min(tokenizer.vocab_size, vocabulary))) - set(tokenizer.all_special_ids))
    return random.Random(0).choices(ordinary, k=PROBE_TOKENS)
