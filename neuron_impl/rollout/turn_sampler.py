"""Sampling one turn after given tokens, from whichever source the run has. Episodes and a `rollout_func` use it."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from grpo_runtime.vllm.protocol import Completion
from grpo_runtime.vllm.rounds import Ask

from ..sampling.scheduler import LocalSampler, completion_seed
from ..types import Sampler, Trajectory
from .parsing import from_sampler, token_lists
from .prompts import PromptEncoder
from .vllm import OverlappingSampler


@dataclass
class TurnSampler:
    """For one rank, in one rollout."""

    encoder: PromptEncoder
    stop_ids: Collection[int]
    sampler: Sampler
    seed: int
    server: OverlappingSampler | None = None
    ask: Ask | None = None  # The server
    drawn: int = 0

    def __call__(self, prompts: list[list[int]], seeds: list[int], lengths: list[int]) -> list[Trajectory]:
        sampler, tokens = self.sampler, list[list[int]]()
        if self.server and self.ask:
            tokens += self.ask(self.server.turn_requests(prompts, seeds, lengths))
        else:
            if isinstance(sampler, LocalSampler):
                for prompt in prompts:
                    self.encoder.check_fits(prompt, sampler.config.max_completion_length, "The history of an episode")
                sampler = replace(sampler, most_tokens=max(lengths))
            tokens = sampler(list(map(list, prompts)), seeds)
        return from_sampler(tokens, prompts, self.stop_ids, lengths, self.encoder)

    def keep_up(self) -> None:
        """While this rank waits for its tools, the server goes on with the other ranks."""
        if self.ask:
            self.ask([])

    def for_rollout_func(self, prompt_ids: list[list[int]], max_tokens: int | None) -> list[Completion]:
        prompts, most = (
            token_lists(prompt_ids, len(prompt_ids), "prompt_ids"),
            self.encoder.config.max_completion_length,
        )
        if max_tokens is not None and not 1 <= max_tokens <= most:
            raise ValueError(f"max_tokens={max_tokens} must be from 1 to max_completion_length, {most}.")
        seeds = [completion_seed(self.seed, self.drawn + index, 0, 0) for index in range(len(prompts))]
        self.drawn += len(prompts)
        turns = self(prompts, seeds, [max_tokens or most] * len(prompts)) if prompts else []
        return [Completion(each.completion_ids, each.sampler_log_probs or ()) for each in turns]
