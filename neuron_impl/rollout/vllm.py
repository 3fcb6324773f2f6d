"""Sampling from a vLLM server, and with `vllm_overlap` sampling one rollout ahead, one step off-policy."""

from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from grpo_runtime.vllm.client import EngineError
from grpo_runtime.vllm.protocol import Completion, Request
from grpo_runtime.vllm.weight_sync import VllmSampler

from ..options import NeuronOptions, stop_strings_of


@dataclass
class PrefetchedRollout:
    """A rollout that was asked for before it was needed."""

    requests: list[dict[str, Any]]
    version: float  # The step whose weights sample it
    task: Future[Any] | None = None
    completions: list[Completion] | None = None


class OverlappingSampler(VllmSampler):
    config: NeuronOptions
    prefetched: PrefetchedRollout | None = None

    def __call__(self, prompt_ids: list[list[int]], seeds: list[int]) -> list[Completion]:
        """What was sampled ahead is used only for the very same request, options included."""
        prefetched = self.finish_prefetch()
        if not prefetched or prefetched.requests != self.requests(prompt_ids, seeds):
            return super().__call__(prompt_ids, seeds)
        self.prefetched, self.metrics["sampling/policy_version"] = None, prefetched.version
        return prefetched.completions or []

    def requests(self, prompt_ids: list[list[int]], seeds: list[int]) -> list[Request]:
        options: Request = {"repetition_penalty": self.config.repetition_penalty}
        if strings := stop_strings_of(self.config):
            options |= {"stop": strings, "skip_special_tokens": False}
        return [request | options for request in super().requests(prompt_ids, seeds)]

    def sync(self, step: int) -> None:
        self.finish_prefetch()  # No rollout may see two versions.
        super().sync(step)

    def prefetch(self, prompt_ids: list[list[int]], seeds: list[int], step: int) -> None:
        requests = self.requests(prompt_ids, seeds)
        self.prefetched = PrefetchedRollout(requests, step, self.rank_zero.begin(lambda: self.engine.sample(requests)))

    def finish_prefetch(self) -> PrefetchedRollout | None:
        if (prefetched := self.prefetched) and prefetched.task:
            self.prefetched = None
            self.prefetched = replace(prefetched, task=None, completions=self.rank_zero.result(prefetched.task))
        return self.prefetched

    def leave(self) -> None:
        if self.prefetched and self.prefetched.task:
            self.prefetched = None
        super().leave()

    def state_dict(self) -> dict[str, Any] | None:
        """The weights that sampled it are gone, so a resumed run could not sample it again."""
        with suppress(EngineError):  # The next rollout meets it again, and this checkpoint comes first.
            self.finish_prefetch()
        if not self.prefetched:
            return None
        completions = [[list(each), each.log_probs] for each in self.prefetched.completions or []]
        return {"requests": self.prefetched.requests, "version": self.prefetched.version, "completions": completions}

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        self.prefetched = None
        if saved and self.config.vllm_overlap:
            completions = [Completion(*pair) for pair in saved["completions"]]
            self.prefetched = PrefetchedRollout(saved["requests"], saved["version"], completions=completions)
