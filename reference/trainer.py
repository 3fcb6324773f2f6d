"""The training loop: sample, reward, compare within each group, and step.

Departures from TRL: dropout is always off, micro-batches keep the order of the rollout, every step is logged, and
a mixture-of-experts model gets no auxiliary loss.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from copy import deepcopy
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, TrainerState, set_seed

from grpo_runtime.checkpoint.folders import find_checkpoint
from grpo_runtime.checkpoint.format import identity_of
from grpo_runtime.checkpoint.manager import CheckpointManager
from grpo_runtime.data import check_training_set, first_row
from grpo_runtime.monitor.health import SkippedSteps, StallDetector
from grpo_runtime.options import check_one_source
from grpo_runtime.rewards.functions import RewardFunc, RewardFunctions, concat_rewards
from grpo_runtime.vllm.options import check_correction, warn_of_extremes
from grpo_runtime.vllm.rank_zero import RankZero
from grpo_runtime.vllm.weight_sync import VllmSampler

from .advantages import Groups, grpo_advantages
from .building import build_model, build_optimizer, build_schedule, count_steps
from .correction import sampler_correction
from .extras.checkpoint import load_run, rewinder, save_run, saved_if_the_engine_fails
from .extras.offload import offloading
from .extras.parallel import Ranks, clip_gradients
from .extras.param_names import own_name
from .extras.saving import save_model
from .extras.weight_sync import Export
from .logprobs import score
from .losses import LossInputs
from .metrics import length_metrics, reward_metrics, update_metrics
from .objective import adapted_entropy_coef, grpo_loss
from .precision import precision_of
from .prompts import encode_prompt, prompt_batches, stop_token_ids
from .rollouts import Batch, Draw, Lists, from_rollout_func, from_sampler, log_probs_from_sampler
from .sampling import LocalSampler, Sampler, sample_seed
from .settings import GRPOConfig
from .truncation import truncated


class GRPOTrainer:
    config_class: Any = GRPOConfig

    def __init__(
        self,
        model: Any,
        reward_funcs: RewardFunc | list[RewardFunc],
        args: Any = None,
        train_dataset: Any = None,
        *,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        peft_config: Any = None,
        sampler: Sampler | None = None,
        rollout_func: Callable[[list[Any], Any], dict[str, Any]] | None = None,
    ) -> None:
        self.args = args = args or self.config_class()
        if not isinstance(args, self.config_class):
            raise ValueError(f"args must be this package's {self.config_class.__name__}, not {type(args)}.")
        check_one_source(args, sampler, rollout_func)
        prompts_per_rollout = args.completions_per_rollout // args.num_generations
        check_training_set(train_dataset, prompts_per_rollout, args.max_steps)
        self.rewards = RewardFunctions(reward_funcs, args, reward_processing_classes)
        self.prompt_batches = partial(
            prompt_batches, train_dataset, prompts_per_rollout, args.shuffle_dataset, args.seed
        )
        self.batches = self.prompt_batches()

        self.ranks = Ranks(args)
        set_seed(args.seed)
        self.model = build_model(model, peft_config)
        self.identity = identity_of(self.model, train_dataset)
        self.ranks.distribute(self.model, self.own_name)
        self.processing_class = processing_class or AutoTokenizer.from_pretrained(self.model.config.name_or_path)
        chat = not isinstance(first_row(train_dataset)["prompt"], str)
        self.stop_ids = stop_token_ids(self.model, self.processing_class, chat)
        self.server = None
        if args.use_vllm:
            export, first = (
                Export(self.model, self.own_name, args),
                RankZero(self.ranks.is_rank_zero, self.ranks.gather),
            )
            self.server = VllmSampler(export, first, args, self.processing_class, self.stop_ids)
        self.sampler, self.rollout_func = sampler or LocalSampler(self.model, args, self.stop_ids), rollout_func

        self.weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        # The reference policy is the model as it arrived. With LoRA this copies the adapter alone.
        self.ref_weights = {name: weight.detach().clone() for name, weight in self.weights.items() if args.beta}
        steps = args.max_steps if args.max_steps > 0 else count_steps(len(train_dataset) // prompts_per_rollout, args)
        self.state = TrainerState(max_steps=steps)
        self.optimizer = build_optimizer(list(self.weights.values()), args)
        self.schedule = build_schedule(self.optimizer, steps, args)
        self.adapts_entropy = getattr(args, "use_adaptive_entropy", False)
        self.entropy_coef = getattr(args, "entropy_coef", 0.0)
        self.applied_entropy_coef = 0.0 if self.adapts_entropy else self.entropy_coef

        self.rollouts_taken = 0
        self.rollout: Batch
        self.unused: Lists = []  # The rows of each micro-batch that the rollout has yet to give
        self.rollout_metrics: dict[str, list[float]] = defaultdict(list)
        self.skips, self.stalls, ranks = SkippedSteps(), StallDetector(), self.ranks
        self.checkpoints = CheckpointManager(
            args, self.state, self.save_with_state, ranks.first, ranks.all_gather, ranks.is_rank_zero, ranks.alone
        )

    def advantages(self, groups: Groups) -> Tensor:
        return grpo_advantages(groups, self.args)

    def loss(self, batch: LossInputs) -> Tensor:
        return grpo_loss(batch, self.args)

    def train(
        self,
        on_step_end: Callable[[dict[str, float]], None] | None = None,
        resume_from_checkpoint: str | Path | bool | None = None,
    ) -> None:
        args, checkpoints = self.args, self.checkpoints
        if checkpoint := resume_from_checkpoint or (not self.state.global_step and args.resume_from_checkpoint):
            self.load_checkpoint(checkpoint)
        with (
            checkpoints.running(self.save_checkpoint, self.skips),
            self.server.in_use() if self.server else nullcontext(),
        ):
            while self.state.global_step < self.state.max_steps:
                with saved_if_the_engine_fails(self), checkpoints.stepping(rewinder(self)):
                    metrics = self.step()
                if on_step_end:
                    on_step_end(metrics)
                if checkpoints.is_due() or (
                    args.save_strategy != "no" and self.state.global_step % args.save_steps == 0
                ):
                    self.save_checkpoint()
                checkpoints.stop_if_signalled()

    def step(self) -> dict[str, float]:
        """One update of the weights."""
        args = self.args
        self.optimizer.zero_grad()
        logged = [self.learn_from(self.next_micro_batch()) for _ in range(args.gradient_accumulation_steps)]
        self.ranks.sum_gradients(list(self.weights.values()))
        grad_norm = clip_gradients(list(self.weights.values()), args.max_grad_norm or math.inf)
        metrics = {"grad_norm": grad_norm, "learning_rate": self.schedule.get_last_lr()[0]}
        self.checkpoints.is_updating = True
        if is_skipped := not self.skips.allows(grad_norm, self.state.global_step + 1, args.max_skipped_steps):
            self.optimizer.zero_grad()  # The optimizer passes over a weight that has no gradient.
        self.optimizer.step()
        self.schedule.step()
        self.state.global_step += 1

        if args.sync_ref_model and self.state.global_step % args.ref_model_sync_steps == 0:
            for name, weight in self.ref_weights.items():  # TR-DPO, arXiv:2404.09656
                weight.lerp_(self.weights[name].detach(), args.ref_model_mixup_alpha)
        if "bonus_entropy" in logged[0]:
            entropy = update_metrics(logged, by_micro_batch=False)["bonus_entropy"]
            if self.adapts_entropy and not is_skipped:
                self.entropy_coef, self.applied_entropy_coef = adapted_entropy_coef(self.entropy_coef, entropy, args)
            metrics["entropy_coef"] = self.entropy_coef

        metrics |= update_metrics(logged, args.metrics_by_micro_batch)
        metrics |= {name: fmean(values) for name, values in self.rollout_metrics.items()}
        metrics |= {"skipped_steps": self.skips.total, "step": self.state.global_step}
        self.checkpoints.run_log.add(metrics, self.rewards.scored if self.rollout_metrics else [])
        self.rollout_metrics.clear()
        self.state.log_history.append(metrics)
        warn_of_extremes(metrics)
        return metrics

    def learn_from(self, batch: Batch) -> dict[str, Tensor]:
        """Add a micro-batch's share to the gradient. Gives its values for the log."""
        with offloading() if self.args.activation_offloading else nullcontext():
            log_probs_BT, entropy_BT = self.log_probs(batch.prompt_ids, batch.completion_ids)
        inputs = LossInputs(
            log_probs_BT,
            entropy_BT,
            batch.old_log_probs_BT,
            batch.ref_log_probs_BT,
            batch.advantages_B,
            batch.mask_BT,
            mean_tokens=max(int(self.rollout.mask_BT.sum()), 1) / self.args.micro_batches_per_rollout,
            entropy_coef=self.applied_entropy_coef,
            sampler_log_probs_BT=batch.sampler_log_probs_BT,
        )
        inputs.correction = sampler_correction(inputs, self.args)
        loss = self.loss(inputs)
        (loss / self.args.gradient_accumulation_steps).backward()
        inputs.log("entropy", entropy_BT)
        return inputs.logged | {"loss": loss.detach()[None]}

    def next_micro_batch(self) -> Batch:
        if not self.unused:
            self.rollout = self.roll_out()
            self.unused = self.micro_batch_rows()
        return self.rollout.take(self.unused.pop(0))

    def micro_batch_rows(self) -> Lists:
        rows_B = torch.arange(self.args.completions_per_rollout)
        return rows_B.view(-1, self.args.micro_batch_size).tolist() * self.args.num_iterations

    def draw(self, prompt_rows: list[dict[str, Any]]) -> Draw:
        """Sample and reward a group for each prompt."""
        args = self.args
        group_size = args.num_generations
        with nullcontext() if self.server else self.ranks.gathered(self.model):
            rows, *own = self.generate([row for row in prompt_rows for _ in range(group_size)])
        texts = self.processing_class.batch_decode(own[1], skip_special_tokens=True)
        rewards_BF, logged = concat_rewards(self.ranks.gather(self.rewards(rows, texts, own[1], self.state)))
        prompt_ids, completion_ids, masks, drawn = map(self.ranks.joined, own)
        self.rollouts_taken += 1
        finished, lengths = (
            [tokens[-1] in self.stop_ids for tokens in completion_ids],
            [sum(map(bool, m)) for m in masks],
        )

        logged |= length_metrics(lengths, finished)
        logged |= reward_metrics(self.rewards.names, rewards_BF, self.rewards.weights_F, group_size)
        self.stalls.observe(logged)
        for name, value in logged.items():
            if not math.isnan(value):  # The mean of a reward that scored nothing
                self.rollout_metrics[name].append(value)
        self.state.num_input_tokens_seen += sum(map(len, prompt_ids)) + sum(lengths)
        self.rollout_metrics["num_tokens"] = [self.state.num_input_tokens_seen]
        return Draw(prompt_ids, completion_ids, masks, drawn, finished, rewards_BF)

    def draw_with_signal(self) -> Draw:
        """DAPO's dynamic sampling (arXiv:2503.14476): a group of equal rewards gives way to one that is not."""
        args, tries = self.args, 0
        draw = self.draw(next(self.batches))
        flat = draw.groups(self.rewards.weights_F, args.num_generations, flat=True)
        while flat and tries < args.dynamic_sampling_tries:
            more, tries = self.draw(next(self.batches)), tries + 1
            for group in more.groups(self.rewards.weights_F, args.num_generations, flat=False)[: len(flat)]:
                draw.replace(flat.pop(0), more, group)
        if args.dynamic_sampling_tries:
            self.rollout_metrics["dynamic_sampling/tries"].append(tries)
            self.rollout_metrics["dynamic_sampling/flat_groups_left"].append(len(flat))
        return draw

    @torch.no_grad()
    def roll_out(self) -> Batch:
        """Take groups of completions, and work out everything that stays fixed while they are trained on."""
        args, group_size = self.args, self.args.num_generations
        prompt_ids, completion_ids, masks, drawn, finished, rewards_BF = self.draw_with_signal()
        finished_B = torch.tensor(finished)
        mask_BT = pad_sequence([torch.tensor(mask).bool() for mask in masks], batch_first=True)
        if args.mask_truncated_completions:
            mask_BT &= finished_B[:, None]
            if not args.truncated_in_baseline:
                rewards_BF[~finished_B] = torch.nan
        old_BT = self.fixed_log_probs(prompt_ids, completion_ids)
        ref_BT = self.fixed_log_probs(prompt_ids, completion_ids, self.ref_weights) if self.ref_weights else old_BT
        kl_B = torch.where(mask_BT, (old_BT - ref_BT).cpu(), 0).sum(dim=1)
        rewards_PGF, lengths_PG, kl_PG = (x.unflatten(0, (-1, group_size)) for x in (rewards_BF, mask_BT.sum(1), kl_B))
        advantages_B = self.advantages(Groups(rewards_PGF, self.rewards.weights_F, lengths_PG, kl_PG)).flatten()
        batch = Batch(prompt_ids, completion_ids, advantages_B.to(old_BT), mask_BT.to(old_BT.device), old_BT, ref_BT)
        batch.sampler_log_probs_BT = self.without_filters(drawn, batch) if any(drawn) else None
        return batch

    def without_filters(self, drawn: list[list[float]], batch: Batch) -> Tensor:
        """The sampler's log-probs, less what its filters added. Or an exact sampler's ratios would all be under 1."""
        args, old_BT = self.args, batch.old_log_probs_BT
        check_correction(args)
        drawn_BT = pad_sequence([old_BT.new_tensor(log_probs) for log_probs in drawn], batch_first=True)
        if args.top_k or args.top_p < 1 or args.min_p:
            drawn_BT -= self.fixed_log_probs(batch.prompt_ids, batch.completion_ids, filtered=True) - old_BT
        return drawn_BT

    def generate(self, rows: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], Lists, Lists, Lists, list[Any]]:
        """For this rank's share: the rows, the prompts, the completions, their masks, and the sampler's log-probs."""
        args, tokenizer, share = self.args, self.processing_class, self.ranks.share
        if not self.ranks.alone:  # For a sampler of the user's that draws from torch's generator
            torch.manual_seed(sample_seed(args.seed, self.rollouts_taken, self.ranks.rank, 1 << 32))
        if self.rollout_func:
            rows = share(rows)
            result = self.rollout_func([deepcopy(row["prompt"]) for row in rows], self)
            return *from_rollout_func(result, rows), [[]] * len(rows)
        prompt_ids = [encode_prompt(tokenizer, row["prompt"], args.chat_template_kwargs) for row in rows]
        if args.max_prompt_length:
            prompt_ids = self.truncate(prompt_ids)
        seeds = [
            sample_seed(args.seed, self.rollouts_taken, *divmod(n, args.num_generations)) for n in range(len(rows))
        ]
        if self.server:
            self.server.sync(self.state.global_step)
            raw = share(self.server(prompt_ids, seeds))
            self.rollout_metrics.update({name: [value] for name, value in self.server.metrics.items()})
        else:
            with precision_of(self.model, args.bf16):
                raw = self.sampler(share(prompt_ids), share(seeds))
        rows, prompt_ids = share(rows), share(prompt_ids)
        completion_ids = from_sampler(raw, len(rows), args.max_completion_length, self.stop_ids)
        masks = [[1] * len(tokens) for tokens in completion_ids]
        return rows, prompt_ids, completion_ids, masks, log_probs_from_sampler(raw, completion_ids)

    def truncate(self, prompt_ids: Lists) -> Lists:
        limit, group_size = self.args.max_prompt_length, self.args.num_generations
        cut = [len(ids) > limit for ids in prompt_ids[::group_size]]
        self.rollout_metrics["prompts/truncated"].append(sum(cut))
        self.rollout_metrics["prompts/truncated_ratio"].append(fmean(cut))
        protected = set(self.args.protected_tokens or [])
        return [truncated(ids, limit, protected, row // group_size) for row, ids in enumerate(prompt_ids)]

    def log_probs(
        self, prompt_ids: Lists, completion_ids: Lists, weights: dict[str, Tensor] | None = None, filtered: bool = False
    ) -> tuple[Tensor, Tensor]:
        share = self.ranks.share
        own = score(self.model, share(prompt_ids), share(completion_ids), self.args, weights or {}, filtered)
        return self.ranks.joined_rows(own[0]), self.ranks.joined_rows(own[1])

    def fixed_log_probs(
        self, prompt_ids: Lists, completion_ids: Lists, weights: dict[str, Tensor] | None = None, filtered: bool = False
    ) -> Tensor:
        """Those of a whole rollout, a micro-batch at a time."""
        size = self.args.micro_batch_size
        parts = [slice(start, start + size) for start in range(0, len(prompt_ids), size)]
        found = [self.log_probs(prompt_ids[part], completion_ids[part], weights, filtered)[0] for part in parts]
        return pad_sequence([row_T for part_BT in found for row_T in part_BT], batch_first=True)

    def own_name(self, name: str) -> str | None:
        """What the bare model calls a weight or a module, or None for a stale copy. Extend it for another wrapper."""
        return own_name(self.model, name)

    def save_model(self, output_dir: str | None = None) -> None:
        """Save the model, or its adapter alone, with the tokenizer. Call it on every rank."""
        folder = Path(output_dir or self.args.output_dir)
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
