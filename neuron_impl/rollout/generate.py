"""Generating a rollout: a group of completions for each prompt of a generation batch, with their rewards."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from zlib import crc32

from torch import Tensor
from transformers import TrainerState

from grpo_runtime.episodes.metrics import tool_counts, with_tool_frequencies
from grpo_runtime.rewards.completions import CompletionDecoder
from grpo_runtime.rewards.functions import RewardFunctions, concat_rewards
from grpo_runtime.rewards.isolation import isolated
from grpo_runtime.vllm.protocol import Completion
from grpo_runtime.vllm.rounds import in_rounds

from ..algorithm.advantages import Rewards, advantages_of
from ..algorithm.metrics import length_metrics, reward_metrics
from ..options import NeuronOptions
from ..parallel.layout import Placement
from ..sampling.scheduler import completion_seed
from ..sampling.turns import EpisodeSampler
from ..types import Example, Sampler, Trajectory
from .episodes import Episodes
from .parsing import from_rollout_func, from_sampler, with_extra_columns
from .prompts import PromptEncoder
from .turn_sampler import TurnSampler
from .vllm import OverlappingSampler

RANK_SEED_KEY = 1 << 32  # In place of a completion's number, so that a rank's seed is no completion's

RolloutFunc = Callable[[list[Any], TurnSampler], Any]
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


class Shard(NamedTuple):
    """What one rank has sampled."""

    trajectories: list[Trajectory]
    rows: list[Example]  # The columns that the reward functions get with each
    episodes: Episodes | None = None
    truncated: int = 0  # Of the prompts that the rank has encoded by itself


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
    episode_sampler: EpisodeSampler | None = None  # It goes on from each episode's KV cache, where `sampler` cannot.
    # From the number of a batch and a prompt's place in it, to the two keys of that prompt's seeds
    seed_keys: Callable[[int, int], tuple[int, int]] | None = None

    def __post_init__(self) -> None:
        self.ranks, config = self.placement.ranks, self.config
        self.decode_completion = CompletionDecoder(
            self.encoder.tokenizer, self.encoder.template.options, parses=config.algorithm == "grpo"
        )

    @property
    def makes_episodes(self) -> bool:
        """If so, each rank finds its prompts, and samples, as it goes."""
        return bool(self.rollout_func or self.encoder.environments)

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
        encoded, truncated = ([], 0) if self.makes_episodes else self.encode(examples)
        if server := self.server:
            server.sync(progress.global_step)
            server.stop_ids = self.stop_ids  # An evaluation set may be of chats, and the training set not.
        served = self.serve(server, encoded, number, progress.global_step, upcoming) if server and encoded else None
        is_sampling = ranks.is_tp_leader or not server  # Without a server, the ranks of a group decode together.

        def work() -> tuple[Shard, ShardScores | None]:
            seed = completion_seed(self.config.seed, number, ranks.dp_rank, RANK_SEED_KEY)
            turns = TurnSampler(self.encoder, self.stop_ids, self.sampler, seed, server)
            with ExitStack() as stack:
                if self.rollout_func or not server:
                    stack.enter_context(self.placement.gathered())
                if server and self.makes_episodes:
                    turns.ask = stack.enter_context(in_rounds(server.engine, server.rank_zero, ranks.rank))
                with ranks.seeded(seed), isolated():
                    shard = self.sample_shard(examples if is_sampling else [], encoded, number, served, turns)
            scores = self.score(shard, progress) if shard.trajectories and ranks.is_tp_leader else None
            return Shard(shard.trajectories, [], None, shard.truncated), scores  # The rest may not be picklable.

        results = ranks.on_each_rank(work)
        leaders = [results[rank - rank % ranks.tp_size][0] for rank in range(len(results))]
        if not server and leaders != [shard for shard, _ in results]:
            raise ValueError(
                "The ranks of a tensor-parallel group sampled different tokens. Seed the sampler alike on each."
            )
        shards = [shard for shard, scores in results if scores]
        rewards_BF, logged = concat_rewards([scores for _, scores in results if scores])
        logged |= server.metrics if server else {}
        if self.encoder.has_tools:
            logged = with_tool_frequencies(logged)
        if self.config.max_prompt_length:
            truncated += round(sum(shard.truncated for shard in shards) / self.group_size)
            logged |= {"prompts/truncated": truncated, "prompts/truncated_ratio": truncated / len(examples)}
        return [each for shard in shards for each in shard.trajectories], rewards_BF, logged

    def encode(self, examples: list[Example]) -> tuple[list[list[int]], int]:
        return self.encoder(examples, "a rollout")

    def request(self, encoded: list[list[int]], number: int) -> tuple[list[list[int]], list[int]]:
        """The prompt and the seed of each completion."""
        return [ids for ids in encoded for _ in range(self.group_size)], self.seeds(len(encoded), number)

    def seeds(self, prompts: int, number: int) -> list[int]:
        places = [self.seed_keys(number, n) if self.seed_keys else (number, n) for n in range(prompts)]
        return [completion_seed(self.config.seed, *place, n) for place in places for n in range(self.group_size)]

    def serve(
        self,
        server: OverlappingSampler,
        encoded: list[list[int]],
        number: int,
        step: int,
        upcoming: Callable[[], list[Example] | None],
    ) -> list[Completion]:
        """This rank's shard of what vLLM samples for the whole rollout."""
        completions = server(*self.request(encoded, number))
        if examples := upcoming():
            server.prefetch(*self.request(self.encode(examples)[0], number + 1), step)
        return self.ranks.dp_shard(completions)

    def sample_shard(
        self,
        examples: list[Example],
        encoded: list[list[int]],
        number: int,
        served: list[Completion] | None,
        turns: TurnSampler,
    ) -> Shard:
        rows = self.ranks.dp_shard([example for example in examples for _ in range(self.group_size)])
        if not rows:
            return Shard([], [])
        if self.rollout_func:
            result = self.rollout_func([deepcopy(row["prompt"]) for row in rows], turns)
            trajectories = from_rollout_func(result, len(rows), self.encoder, takes_log_probs=self.config.use_vllm)
            return Shard(trajectories, with_extra_columns(rows, result))
        seeds = self.ranks.dp_shard(self.seeds(len(examples), number))
        if self.makes_episodes:
            return self.run_episodes(rows, seeds, turns)
        prompts = self.ranks.dp_shard(self.request(encoded, number)[0])
        tokens = served or self.sampler(list(map(list, prompts)), seeds)
        lengths = [self.config.max_completion_length] * len(rows)
        return Shard(from_sampler(tokens, prompts, self.stop_ids, lengths, self.encoder), rows)

    def run_episodes(self, rows: list[Example], seeds: list[int], turns: TurnSampler) -> Shard:
        environments = self.encoder.environments
        assert environments
        tasks = environments.begin(rows)
        rows = [task.row for task in tasks]
        prompts, truncated = self.encoder(rows, "a rollout")
        if not environments.has_tools:
            return Shard(turns(prompts, seeds, [self.config.max_completion_length] * len(rows)), rows, None, truncated)
        runner = environments.runner(self.rewards.loop)
        episodes = Episodes(tasks, prompts, seeds, self.encoder, self.decode_completion, runner, self.stop_ids)
        if self.episode_sampler:
            self.episode_sampler(episodes)
        else:
            episodes.run(turns, turns.keep_up)
        return Shard([each.trajectory for each in episodes.all], rows, episodes, truncated)

    def score(self, shard: Shard, progress: TrainerState) -> ShardScores:
        ids = [trajectory.completion_ids for trajectory in shard.trajectories]
        texts = self.encoder.decode(ids)
        if episodes := shard.episodes:
            rewards_BF, logged = self.rewards(shard.rows, texts, ids, progress, episodes.for_rewards())
            calls, failures = zip(*((each.calls, each.failures) for each in episodes.all), strict=True)
            return rewards_BF, logged | tool_counts(calls, failures)
        decoded = [
            self.decode_completion(row["prompt"], each.prompt_ids, each.completion_ids, text)
            for row, each, text in zip(shard.rows, shard.trajectories, texts, strict=True)
        ]
        return self.rewards(shard.rows, texts, ids, progress, decoded)

    def has_stopped(self, trajectory: Trajectory) -> bool:
        tokens, counted = trajectory.completion_ids, trajectory.counted
        last_turn = tokens[len(tokens) - [*counted[::-1], False].index(False) :]
        return tokens[-1] in self.stop_ids or self.encoder.stop_strings.are_in(last_turn)

    def assemble(self, trajectories: list[Trajectory], rewards_BF: Tensor, logged: dict[str, float]) -> Rollout:
        finished = list(map(self.has_stopped, trajectories))
        rewards = Rewards(rewards_BF.unflatten(0, (-1, self.group_size)), self.rewards.weights_F)
        lengths = [sum(trajectory.counted) for trajectory in trajectories]
        metrics = length_metrics(lengths, finished) | reward_metrics(self.rewards.names, rewards) | logged
        for trajectory, is_finished in zip(trajectories, finished, strict=True):
            trajectory.temperature = self.config.temperature
            if self.config.mask_truncated_completions and not is_finished:
                trajectory.counted = [False] * len(trajectory.counted)
        tokens = sum(lengths) + sum(len(trajectory.prompt_ids) for trajectory in trajectories)
        return Rollout(trajectories, rewards, tokens, metrics)
