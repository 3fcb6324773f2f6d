"""`GRPOTrainer`: the core's loop, with each stage wrapped in what a long run needs. None of it changes the maths."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from itertools import count
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from peft import PeftConfig
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from grpo_runtime.checkpoint.folders import find_checkpoint
from grpo_runtime.checkpoint.format import identity_of, with_prompt
from grpo_runtime.checkpoint.manager import CheckpointManager
from grpo_runtime.data import check_row, check_training_set, first_row, is_stream, known_prompts, stream_batches
from grpo_runtime.episodes.environments import environments_of
from grpo_runtime.episodes.metrics import tool_counts, with_tool_frequencies
from grpo_runtime.episodes.template import template_for
from grpo_runtime.monitor.health import SkippedSteps, StallDetector
from grpo_runtime.options import check_one_source
from grpo_runtime.rewards.completions import CompletionDecoder
from grpo_runtime.rewards.functions import RewardFunctions, concat_rewards
from grpo_runtime.rewards.isolation import isolated
from grpo_runtime.vllm.options import check_correction, warn_of_extremes
from grpo_runtime.vllm.own_server import has_server
from grpo_runtime.vllm.protocol import Completion, log_probs_of
from grpo_runtime.vllm.rank_zero import RankZero
from grpo_runtime.vllm.rounds import in_rounds
from grpo_runtime.vllm.weight_sync import VllmSampler

from ..logprobs import Tokens, Weights
from ..prompts import Row, stop_token_ids
from ..rollout import Trajectory, from_rollout_func
from ..sampling import Sampler, cut_at_stop, sample_seed
from ..trainer import RewardFunc, Trainer
from .checkpoint import load_run, rewinder, save_run
from .checks import check_completions, check_episodes
from .compat import EarlierNames
from .config import GRPOConfig, RLOOConfig
from .episodes import EpisodeRun, SampleTurns, ToolEpisode
from .loading import prepared_model
from .offload import offloading
from .parallel import Ranks, clip_sharded_gradients, weights_set_to
from .param_names import unwrapped_name
from .saving import save_model
from .weight_sync import PolicyWeights


class GRPOTrainer(Trainer, EarlierNames):
    config_class: ClassVar[type[GRPOConfig | RLOOConfig]] = GRPOConfig
    args: GRPOConfig | RLOOConfig
    turns: tuple[SampleTurns, Iterator[int]] | None = None  # While a rollout_func runs: its sampler and its seeds

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: RewardFunc | list[RewardFunc] | None = None,
        args: GRPOConfig | RLOOConfig | None = None,
        train_dataset: Any = None,
        *,
        processing_class: PreTrainedTokenizerBase | None = None,
        reward_processing_classes: Any = None,
        peft_config: PeftConfig | None = None,
        sampler: Sampler | None = None,
        rollout_func: Callable[[list[Any], Any], dict[str, Any]] | None = None,
        tools: list[Callable[..., Any]] | None = None,
        environment_factory: Any = None,
    ) -> None:
        args = args or self.config_class()
        if not isinstance(args, self.config_class):
            expected = f"{self.config_class.__name__}, from {self.config_class.__module__}"
            raise ValueError(f"args must be this package's {expected}, not {type(args)}.")
        check_one_source(args.runtime, sampler, rollout_func)
        self.environments = environments = environments_of(tools, environment_factory, args.runtime, rollout_func)
        if environments:
            if args.tensor_parallel_size > 1:
                raise ValueError("Under tensor parallelism, each rank of a group would run every tool. Use fsdp alone.")
            train_dataset = environments.training_set(train_dataset, args.prompts_per_rollout)
        check_training_set(train_dataset, args.prompts_per_rollout, args.max_steps)
        for index, row in enumerate(() if is_stream(train_dataset) else train_dataset):
            check_row(row, index, "train_dataset")  # Now, so that a bad one does not end the run hours in
        first_row(train_dataset)  # Of a stream, which is otherwise checked as it is read
        added = environments.reward_funcs() if environments else []
        self.rewards = RewardFunctions(reward_funcs, args.runtime, reward_processing_classes, added)
        self.ranks = ranks = Ranks(args)
        super().__init__(
            model,
            self.rewards.funcs[: len(self.rewards.funcs) - len(added)],  # Those that reward_weights is for
            args,
            train_dataset,
            processing_class=processing_class,
            peft_config=peft_config,
            sampler=sampler,
            rollout_func=rollout_func,
        )
        self.reward_names, self.reward_weights_F = self.rewards.names, self.rewards.weights_F
        self.template = template_for(self.processing_class, args.chat_template_kwargs, environments)
        parses = isinstance(args, GRPOConfig)
        self.decode_completion = CompletionDecoder(self.processing_class, self.template.options, parses)
        self.logged_by_rewards: dict[str, float] = {}
        for index, prompt in enumerate([] if rollout_func else known_prompts(train_dataset)):
            self.template.warn_of(prompt, f"Row {index} of train_dataset")
        if self.template.applies_to(known_prompts(train_dataset)):  # In place, as the sampler holds this set
            self.stop_ids.update(stop_token_ids(self.model, self.processing_class, chat=True))
        self.server = None
        if has_server(args.runtime, self.model, ranks.device.type):
            policy = PolicyWeights(self.model, self.own_name, args.bf16)
            rank_zero = RankZero(ranks.is_rank_zero, ranks.all_gather)
            self.server = VllmSampler(policy, rank_zero, args.runtime, self.processing_class, self.stop_ids)
        self.skips, self.stalls = SkippedSteps(), StallDetector()
        self.checkpoints = CheckpointManager(
            args.runtime,
            self.state,
            self.save_with_state,
            ranks.on_rank_zero,
            ranks.all_gather,
            ranks.is_rank_zero,
            ranks.is_single_process,
        )

    def prepare_model(self, model: str | PreTrainedModel, peft_config: PeftConfig | None) -> PreTrainedModel:
        self.model = prepared_model(model, peft_config)
        prompts = () if is_stream(self.train_dataset) else known_prompts(self.train_dataset)
        self.identity = identity_of(self.model, reduce(with_prompt, prompts, None))
        self.ranks.distribute(self.model, self.own_name)
        return self.model

    def prompt_batches(self) -> Iterator[list[Row]]:
        if not is_stream(self.train_dataset):
            return super().prompt_batches()
        return stream_batches(
            self.train_dataset, self.args.prompts_per_rollout, self.args.shuffle_dataset, self.args.seed
        )

    def train(
        self,
        on_step_end: Callable[[dict[str, float]], None] | None = None,
        resume_from_checkpoint: str | Path | bool | None = None,
    ) -> None:
        args, checkpoints = self.args, self.checkpoints
        if checkpoint := resume_from_checkpoint or (not self.state.global_step and args.resume_from_checkpoint):
            self.load_checkpoint(checkpoint)

        def after_step(metrics: dict[str, float]) -> None:
            if on_step_end:
                on_step_end(metrics)
            if checkpoints.is_due() or (args.save_strategy != "no" and self.state.global_step % args.save_steps == 0):
                self.save_checkpoint()
            checkpoints.stop_if_signalled()

        with (
            checkpoints.running(self.save_checkpoint, self.skips),
            self.server.in_use() if self.server else nullcontext(),
        ):
            super().train(after_step)

    def step(self) -> dict[str, float]:
        with (
            self.checkpoints.saving_if_vllm_fails(self.save_checkpoint),
            self.checkpoints.stepping(rewinder(self), self.rewards.rewinder()),
        ):
            metrics = super().step()
            metrics["skipped_steps"] = self.skips.total
            self.checkpoints.run_log.add(metrics, self.rewards.scored if "num_tokens" in metrics else [])
            warn_of_extremes(metrics)
        return metrics

    def sample_groups(self) -> list[Trajectory]:
        if not self.environments:
            return super().sample_groups()
        return self.run_episodes([row for row in next(self.batches) for _ in range(self.args.num_generations)])

    def sample(self, rows: list[Row]) -> list[Trajectory]:
        for row in rows:  # Those of a stream are seen only now.
            self.template.warn_of(row["prompt"], "A row of train_dataset")
        return super().sample(rows)

    # Each data-parallel rank samples, rewards and scores its shard, and an all-gather gives every rank the whole.

    def generate(self, prompt_ids: Tokens, seeds: list[int]) -> Tokens:
        ranks = self.ranks
        self.seed_this_rank()
        self.sync_server()
        if self.server:
            return list(self.server(prompt_ids, seeds))
        with ranks.unsharded(self.model), isolated():
            local = super().generate(ranks.shard(prompt_ids), ranks.shard(seeds))
        check_completions(local, len(ranks.shard(seeds)))
        completions = ranks.concat([Completion(tokens, getattr(tokens, "log_probs", [])) for tokens in local])
        if any(tokens.log_probs for tokens in completions):
            check_correction(self.args.runtime)
        return list(completions)

    def run_episodes(self, rows: list[Row]) -> list[Trajectory]:
        self.seed_this_rank()
        self.sync_server()
        args, shard = self.args, self.ranks.shard(rows)
        with self.ranks.unsharded(self.model), self.sampling_turns() as sample_turns, isolated():
            if self.environments:
                places = (divmod(index, args.num_generations) for index in range(len(rows)))
                seeds = [sample_seed(args.seed, self.loop.rollouts_taken, *place) for place in places]
                local = list[Trajectory](
                    EpisodeRun(self, self.environments, sample_turns, self.ranks.shard(seeds))(shard)
                )
            else:
                local = self.call_rollout_func(shard, sample_turns)
        # A row stays on its rank, as it may have gained columns that cannot be pickled.
        trajectories = self.ranks.concat([replace(each, row={}) for each in local])
        for gathered, each in zip(self.ranks.shard(trajectories), local, strict=True):
            gathered.row = each.row
        if any(each.sampler_log_probs for each in trajectories):
            check_correction(args.runtime)
        return trajectories

    def call_rollout_func(self, rows: list[Row], sample_turns: SampleTurns) -> list[Trajectory]:
        assert self.rollout_func
        rank = self.ranks.dp_rank
        self.turns = (
            sample_turns,
            (sample_seed(self.args.seed, self.loop.rollouts_taken, rank, n) for n in count(1 << 33)),
        )
        try:
            result = self.rollout_func([deepcopy(row["prompt"]) for row in rows], self)
        finally:
            self.turns = None
        check_episodes(result, len(rows))
        trajectories = from_rollout_func(result, rows)
        if self.args.use_vllm:  # As in TRL, its log-probs are not used otherwise.
            for each, log_probs in zip(trajectories, log_probs_of(result, [t.mask for t in trajectories]), strict=True):
                each.sampler_log_probs = log_probs
        return trajectories

    def sample_turn(self, prompt_ids: Tokens, max_tokens: int | None = None) -> list[Completion]:
        """For a `rollout_func`: a completion of each list of tokens. From vLLM, each also has its `log_probs`."""
        if not self.turns:
            raise RuntimeError("sample_turn can be called only from inside a rollout_func.")
        (sample_turns, seeds), most = self.turns, max_tokens or self.args.max_completion_length
        drawn = sample_turns(prompt_ids, [next(seeds) for _ in prompt_ids], [most] * len(prompt_ids))
        kept = [cut_at_stop(list(raw[:most]), self.stop_ids) for raw in drawn]
        return [
            Completion(ids, getattr(raw, "log_probs", [])[: len(ids)]) for ids, raw in zip(kept, drawn, strict=True)
        ]

    @contextmanager
    def sampling_turns(self) -> Iterator[SampleTurns]:
        """Inside this, a rank samples as often as it needs."""

        def locally(prompt_ids: Tokens, seeds: list[int], _: list[int]) -> Tokens:
            check_completions(completions := Trainer.generate(self, prompt_ids, seeds), len(seeds))
            return completions

        if not (server := self.server):
            yield locally
            return
        with in_rounds(server.engine, server.rank_zero, dist.get_rank() if dist.is_initialized() else 0) as ask:
            yield lambda *turns: list(ask(server.turn_requests(*turns)))

    def sync_server(self) -> None:
        if self.server:
            self.server.sync(self.state.global_step)
            self.rollout_metrics.update({name: [value] for name, value in self.server.metrics.items()})

    def seed_this_rank(self) -> None:
        """For a user's sampler or reward that draws from torch's generator."""
        if not self.ranks.is_single_process:
            torch.manual_seed(sample_seed(self.args.seed, self.loop.rollouts_taken, self.ranks.dp_rank, 1 << 32))

    def reward(self, trajectories: list[Trajectory], texts: list[str]) -> list[list[float]]:
        local, texts = self.ranks.shard(trajectories), self.ranks.shard(texts)
        rows, completion_ids = [each.row for each in local], [each.completion_ids for each in local]
        decoded = [
            (each.messages, each.latest_turn)
            if isinstance(each, ToolEpisode) and each.latest_turn and not isinstance(each.row["prompt"], str)
            else self.decode_completion(each.row["prompt"], each.prompt_ids, each.completion_ids, text)
            for each, text in zip(local, texts, strict=True)
        ]
        scored = self.rewards(rows, texts, completion_ids, self.state, decoded)
        if self.environments and self.environments.has_tools:
            counts = ((each.calls, each.failures) for each in trajectories if isinstance(each, ToolEpisode))
            self.log_rollout(with_tool_frequencies(tool_counts(*zip(*counts, strict=True))))
        self.checkpoints.stop_if_job_signalled()
        rewards_BF, self.logged_by_rewards = concat_rewards(self.ranks.all_gather_dp(scored))
        return rewards_BF.tolist()

    def log_rollout(self, metrics: dict[str, float]) -> None:
        if "frac_reward_zero_std" in metrics:
            self.stalls.observe(metrics, self.reward_names)
            metrics = {name: value for name, value in self.logged_by_rewards.items() if not math.isnan(value)} | metrics
        super().log_rollout(metrics)

    def log_probs(
        self, prompt_ids: Tokens, completion_ids: Tokens, weights: Weights = None, filtered: bool = False
    ) -> tuple[Tensor, Tensor]:
        ranks, offloads = self.ranks, self.args.activation_offloading and torch.is_grad_enabled()
        with weights_set_to(self.model, weights or {}), offloading() if offloads else nullcontext():
            local = super().log_probs(ranks.shard(prompt_ids), ranks.shard(completion_ids), None, filtered)
            return ranks.concat_rows(local[0]), ranks.concat_rows(local[1])

    def clip_gradients(self) -> float:
        if self.ranks.is_single_process:
            return super().clip_gradients()
        self.ranks.all_reduce_gradients(list(self.weights.values()))
        return clip_sharded_gradients(list(self.weights.values()), self.args.max_grad_norm or math.inf)

    def update(self, grad_norm: float, logged: list[dict[str, Tensor]]) -> None:
        self.checkpoints.is_updating = True
        if self.skips.allows(grad_norm, self.state.global_step + 1, self.args.max_skipped_steps):
            super().update(grad_norm, logged)
        else:
            self.optimizer.zero_grad()
            self.optimizer.step()  # It passes over a weight that has no gradient, and the schedule sees a step.

    # Saving and resuming

    def own_name(self, name: str) -> str | None:
        """What the bare model calls a weight or a module, or None for a stale copy. Extend it for another wrapper."""
        return unwrapped_name(self.model, name)

    def save_model(self, output_dir: str | None = None) -> None:
        """Save the model, or its adapter alone, with the tokenizer. Call it on every rank."""
        with self.checkpoints.claim.saving_model(Path(output_dir or self.args.output_dir)) as folder:
            save_model(self.model, self.own_name, folder, self.ranks.is_rank_zero)
            if self.ranks.is_rank_zero:
                self.processing_class.save_pretrained(folder)

    def save_checkpoint(self, folder: str | Path | None = None) -> Path:
        """By default a new folder in `output_dir`, with the model, which is written whole or not at all."""
        if folder is None:
            return self.checkpoints.save()
        save_run(self, Path(folder))
        return Path(folder)

    def save_with_state(self, folder: Path) -> None:
        self.save_model(str(folder))
        save_run(self, folder)

    def load_checkpoint(self, folder: str | Path | bool) -> None:
        """Into a new trainer that was built as the saved one was. True stands for the newest in `output_dir`."""
        load_run(self, found := find_checkpoint(folder, self.args.output_dir))
        self.checkpoints.resumed_from(found)


class RLOOTrainer(GRPOTrainer):
    config_class = RLOOConfig
