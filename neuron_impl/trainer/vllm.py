"""Sampling from a vLLM server: what it is told of the policy, and sampling one rollout ahead."""

from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any, cast

import torch

from grpo_runtime.vllm.client import EngineError
from grpo_runtime.vllm.protocol import Completion, sampling_requests
from grpo_runtime.vllm.weight_sync import VllmSampler

from ..backends import extracts_graphs_only
from ..model.export import Export
from ..parallel.process_group import Method
from ..rollout.generate import Sample
from ..training.device_batch import pack
from ..training.step import Updater

LONGEST_PROBE = 32


class ServedPolicy(Export):
    def __init__(self, updater: Updater) -> None:
        self.learner, planner = updater.learner, updater.planner
        policy = self.learner.policy
        super().__init__(policy.model, policy.placement, policy.placement.name_of)
        self.is_fp32 = not policy.bf16 and all(weight.element_size() >= 4 for weight in self.model.parameters())
        self.longest_probe = min(planner.max_row_tokens or LONGEST_PROBE, LONGEST_PROBE)
        # A row of its own, since one of training's may be a hundred times as long.
        alone = {"micro_batch_size": 1, "batch_size": 1, "group_size": 1, "max_completion_length": self.longest_probe}
        self.planner = replace(planner, **alone, prompt_buckets=[1], row_buckets=None, chosen={})  # type: ignore[arg-type]

    def log_probs(self, tokens: list[int]) -> list[float]:
        learner = self.learner
        learner.follow_model()
        sample = Sample(tokens[:1], tokens[1:], [True] * len(tokens[1:]))
        part = pack([sample], self.planner, learner.backend, self.placement.ranks)
        return part.by_sample(learner.backend.download([learner.score(row)[0] for row in part.rows]))[0].tolist()

    @contextmanager
    def perturbed(self, share: float) -> Iterator[None]:
        generator = torch.Generator().manual_seed(0)
        shapes = map(self.placement.whole_shape, self.placement.weights)
        noise = self.placement.upload(torch.randn(shape, generator=generator) for shape in shapes)
        with self.placement.set_to(self.learner.mix(noise, 1 - share)):
            yield


@dataclass
class Ahead:
    """A rollout that was asked for before it was needed."""

    requests: list[dict[str, Any]]
    version: float
    task: Future[Any] | None = None
    completions: list[Completion] | None = None


class OverlappingSampler(VllmSampler):
    ahead: Ahead | None = None

    def __call__(self, prompt_ids: list[list[int]], seeds: list[int]) -> list[Completion]:
        """What was sampled ahead is used only for the very same request, options included."""
        ahead = self.finish_ahead()
        if not ahead or ahead.requests != sampling_requests(prompt_ids, seeds, self.config, self.stop_ids):
            return super().__call__(prompt_ids, seeds)
        self.ahead, self.metrics["sampling/policy_version"] = None, ahead.version
        return ahead.completions or []

    def sync(self, step: int) -> None:
        self.finish_ahead()  # No rollout may see two versions.
        super().sync(step)

    def sample_ahead(self, prompt_ids: list[list[int]], seeds: list[int], step: int) -> None:
        requests = sampling_requests(prompt_ids, seeds, self.config, self.stop_ids)
        self.ahead = Ahead(requests, step, self.rank_zero.begin(lambda: self.engine.sample(requests)))

    def finish_ahead(self) -> Ahead | None:
        if (ahead := self.ahead) and ahead.task:
            self.ahead = None
            self.ahead = replace(ahead, task=None, completions=self.rank_zero.result(ahead.task))
        return self.ahead

    def leave(self) -> None:
        if self.ahead and self.ahead.task:
            self.ahead = None
        super().leave()

    def state_dict(self) -> dict[str, Any] | None:
        """The weights that sampled it are gone, so a resumed run could not sample it again."""
        with suppress(EngineError):  # The next rollout meets it again, and this checkpoint comes first.
            self.finish_ahead()
        if not self.ahead:
            return None
        completions = [[list(each), each.log_probs] for each in self.ahead.completions or []]
        return {"requests": self.ahead.requests, "version": self.ahead.version, "completions": completions}

    def load_state_dict(self, saved: dict[str, Any] | None) -> None:
        self.ahead = None
        if saved and self.config.vllm_overlap:
            completions = [Completion(*pair) for pair in saved["completions"]]
            self.ahead = Ahead(saved["requests"], saved["version"], completions=completions)


def with_the_server(method: Method) -> Method:
    """For a trainer's method that samples. If the server fails for good, the steps that were taken are saved."""

    @wraps(method)
    def served(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        if not trainer.server or trainer.server.users or extracts_graphs_only():
            return method(trainer, *args, **kwargs)
        with trainer.server.in_use(), trainer.checkpoints.saving_if_vllm_fails(trainer.save_checkpoint):
            return method(trainer, *args, **kwargs)

    return cast(Method, served)
