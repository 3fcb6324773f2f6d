"""Generating a rollout: a group of completions for each prompt of a generation batch, with their rewards."""

from collections.abc import Callable, Collection
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any
from zlib import crc32

from torch import Tensor
from transformers import TrainerState

from grpo_runtime.rewards.completions import CompletionDecoder
from grpo_runtime.rewards.functions import RewardFunctions, concat_rewards
from grpo_runtime.rewards.isolation import isolated
from grpo_runtime.vllm.protocol import Completion

from ..algorithm.advantages import Rewards, advantages_of
from ..algorithm.metrics import length_metrics, reward_metrics
from ..options import NeuronOptions
from ..parallel.layout import Placement
from ..sampling.scheduler import completion_seed
from ..types import Example, Sampler, Trajectory
from .parsing import from_rollout_func, from_sampler, with_extra_columns
from .prompts import PromptEncoder
from .vllm import OverlappingSampler

RANK_SEED_KEY = 1 << 32  # In place of a completion's number, so that a rank's seed is no completion's

RolloutFunc = Callable[[list[Any]], Any]
ShardScores = tuple[Tensor, dict[str, float]]  # rewards_BF, and what the reward functions logged


@dataclass
class Rollout:
    trajectories: list[Trajectory]  # Group by group
    rewards: Rewards
    tokens: int  # Of the prompts, and of the completions but for a tool's
    metrics: dict[str, float]
    trained_metrics: dict[str, float] = field(default_factory=dict)  # Those that are known once it is packed
    advantages: list[float] | None = None  # Given, if it is part of a larger one

    def set_advantages(self, config: NeuronOptions, kl_B: Tensor | None) -> None:
        advantages = self.advantages or advantages_of(self.rewards, config, kl_B).tolist()
        for trajectory, advantage in zip(self.trajectories, advantages, strict=True):
            trajectory.advantage = advantage
        if kl_B is not None:
            tokens = sum(sum(trajectory.counted) for trajectory in self.trajectories)
            self.trained_metrics["kl"] = kl_B.sum().item() / max(tokens, 1)

    def replace_group(self, group: int, other: "Rollout", source: int) -> None:
        size = self.rewards.values_PGF.shape[1]
        self.trajectories[group * size : (group + 1) * size] = other.trajectories[source * size : (source + 1) * size]
        self.rewards.values_PGF[group] = other.rewards.values_PGF[source]


@dataclass
class RolloutGenerator:
    config: NeuronOptions
    encoder: PromptEncoder
    rewards: RewardFunctions
    placement: Placement
    stop_ids: Collection[int]
    group_size: int
    sampler: Sampler
    # Either of these takes the place of the sampler.
    rollout_func: RolloutFunc | None = None
    server: OverlappingSampler | None = None
    # From the number of a batch and a prompt's place in it, to the two keys of that prompt's seeds
    seed_keys: Callable[[int, int], tuple[int, int]] | None = None

    def __post_init__(self) -> None:
        self.ranks, config = self.placement.ranks, self.config
        self.decode_completion = CompletionDecoder(
            self.encoder.tokenizer, config.chat_template_kwargs, parses=config.algorithm == "grpo"
        )

    def __call__(
        self,
        examples: list[Example],
        number: int,
        progress: TrainerState,
        upcoming: Callable[[], list[Example] | None] = lambda: None,
    ) -> Rollout:
        """`number` keys the seeds. `upcoming` gives the next rollout's examples, if vLLM is to sample those ahead."""
        return self.assemble(*self.sample_and_score(examples, number, progress, upcoming))

    def sample_and_score(
        self,
        examples: list[Example],
        number: int,
        progress: TrainerState,
        upcoming: Callable[[], list[Example] | None] = lambda: None,
    ) -> tuple[list[Trajectory], Tensor, dict[str, float]]:
        """Each data-parallel rank samples and rewards its shard, and then every rank knows the whole."""
        ranks = self.ranks
        if len(set(ranks.all_gather(crc32(ascii([each["prompt"] for each in examples]).encode())))) > 1:
            raise ValueError("The ranks have different prompts. Build the same dataset on each, and seed any shuffle.")
        encoded, truncated = ([], 0) if self.rollout_func else self.encode(examples)
        served = self.serve(self.server, encoded, number, progress.global_step, upcoming) if self.server else None

        def work() -> tuple[list[Trajectory], ShardScores | None]:
            weights = nullcontext() if self.server else self.placement.gathered()
            seed = completion_seed(self.config.seed, number, ranks.dp_rank, RANK_SEED_KEY)
            with weights, ranks.seeded(seed), isolated():
                shard, columns = self.sample_shard(examples, encoded, number, served)
            return shard, self.score(shard, columns, progress) if shard and ranks.is_tp_leader else None

        results = ranks.on_each_rank(work)
        if any(shard != results[rank - rank % ranks.tp_size][0] for rank, (shard, _) in enumerate(results)):
            raise ValueError(
                "The ranks of a tensor-parallel group sampled different tokens. Seed the sampler alike on each."
            )
        rewards_BF, logged = concat_rewards([scores for _, scores in results if scores])
        logged |= self.server.metrics if self.server else {}
        if self.config.max_prompt_length:
            logged |= {"prompts/truncated": truncated, "prompts/truncated_ratio": truncated / len(examples)}
        return [each for shard, scores in results if scores for each in shard], rewards_BF, logged

    def encode(self, examples: list[Example]) -> tuple[list[list[int]], int]:
        return self.encoder([example["prompt"] for example in examples], "a rollout")

    def request(self, encoded: list[list[int]], number: int) -> tuple[list[list[int]], list[int]]:
        """The prompt and the seed of each completion."""
        keys = [(prompt, sample) for prompt in range(len(encoded)) for sample in range(self.group_size)]
        places = [self.seed_keys(number, n) if self.seed_keys else (number, n) for n in range(len(encoded))]
        seeds = [completion_seed(self.config.seed, *places[prompt], sample) for prompt, sample in keys]
        return [encoded[prompt] for prompt, _ in keys], seeds

    def serve(
        self,
        server: OverlappingSampler,
        encoded: list[list[int]],
        number: int,
        step: int,
        upcoming: Callable[[], list[Example] | None],
    ) -> list[Completion]:
        """This rank's shard of what vLLM samples for the whole rollout."""
        server.sync(step)
        server.stop_ids = self.stop_ids  # An evaluation set may be of chats, and the training set not.
        completions = server(*self.request(encoded, number))
        if examples := upcoming():
            server.prefetch(*self.request(self.encode(examples)[0], number + 1), step)
        return self.ranks.dp_shard(completions)

    def sample_shard(
        self, examples: list[Example], encoded: list[list[int]], number: int, served: list[Completion] | None
    ) -> tuple[list[Trajectory], list[Example]]:
        """This rank's trajectories, and the columns that the reward functions get with each."""
        columns = self.ranks.dp_shard([example for example in examples for _ in range(self.group_size)])
        if not columns:
            return [], []
        if self.rollout_func:
            result = self.rollout_func([deepcopy(example["prompt"]) for example in columns])
            return from_rollout_func(result, len(columns), self.encoder), with_extra_columns(columns, result)
        all_prompts, all_seeds = self.request(encoded, number)
        prompts, seeds = self.ranks.dp_shard(all_prompts), self.ranks.dp_shard(all_seeds)
        tokens = served or self.sampler(list(map(list, prompts)), seeds)
        return from_sampler(tokens, prompts, self.stop_ids, self.config.max_completion_length, self.encoder), columns

    def score(self, shard: list[Trajectory], columns: list[Example], progress: TrainerState) -> ShardScores:
        ids = [trajectory.completion_ids for trajectory in shard]
        texts = self.encoder.decode(ids)
        decoded = [
            self.decode_completion(row["prompt"], each.prompt_ids, each.completion_ids, text)
            for row, each, text in zip(columns, shard, texts, strict=True)
        ]
        return self.rewards(columns, texts, ids, progress, decoded)

    def assemble(self, trajectories: list[Trajectory], rewards_BF: Tensor, logged: dict[str, float]) -> Rollout:
        finished = [trajectory.completion_ids[-1] in self.stop_ids for trajectory in trajectories]
        rewards = Rewards(rewards_BF.unflatten(0, (-1, self.group_size)), self.rewards.weights_F)
        lengths = [sum(trajectory.counted) for trajectory in trajectories]
        metrics = length_metrics(lengths, finished) | reward_metrics(self.rewards.names, rewards) | logged
        for trajectory, is_finished in zip(trajectories, finished, strict=True):
            trajectory.temperature = self.config.temperature
            if self.config.mask_truncated_completions and not is_finished:
                trajectory.counted = [False] * len(trajectory.counted)
        tokens = sum(lengths) + sum(len(trajectory.prompt_ids) for trajectory in trajectories)
        return Rollout(trajectories, rewards, tokens, metrics)
