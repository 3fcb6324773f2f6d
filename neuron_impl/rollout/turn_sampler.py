"""Sampling one turn after given tokens, from whichever source the run has. Episodes and a `rollout_func` use it."""

import math
from collections.abc import Collection
from copy import copy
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
        if self.server and self.ask:
            tokens = list[list[int]](self.ask(self.server.turn_requests(prompts, seeds, lengths)))
        elif isinstance(self.sampler, LocalSampler):
            tokens = self.on_device(self.sampler, prompts, seeds, lengths)
        else:
            tokens = self.sampler(list(map(list, prompts)), seeds)
        return from_sampler(tokens, prompts, self.stop_ids, lengths, self.encoder)

    def on_device(
        self, sampler: LocalSampler, prompts: list[list[int]], seeds: list[int], lengths: list[int]
    ) -> list[list[int]]:
        """In the shapes of a first turn, unless a history is too long for those."""
        limit, config, longest = sampler.facts.position_limit or math.inf, copy(sampler.config), max(map(len, prompts))
        for prompt, length in zip(prompts, lengths, strict=True):
            if not 0 < len(prompt) <= limit - length:
                raise ValueError(
                    f"A turn of {length} tokens cannot follow {len(prompt)}: there must be some, and the model has "
                    f"{limit} positions. Lower max_tokens or max_completion_length."
                )
            self.encoder.check_vocabulary(prompt, "The history of an episode")
        if config.prompt_buckets and longest > max(config.prompt_buckets):
            vars(config)["prompt_buckets"] = None
        if longest + config.max_completion_length <= limit:
            return replace(sampler, config=config, most_tokens=max(lengths))(prompts, seeds)
        tokens = dict[int, list[int]]()
        for length in sorted(set(lengths)):
            places = [place for place, each in enumerate(lengths) if each == length]
            vars(config)["max_completion_length"] = length
            drawn = replace(sampler, config=config)([prompts[n] for n in places], [seeds[n] for n in places])
            tokens.update(zip(places, drawn, strict=True))
        return [tokens[place] for place in range(len(prompts))]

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
