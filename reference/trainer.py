"""The training loop: sample, reward, advantages, log-probs, loss, step. Read `roll_out` and `step` first.

Departures from TRL: dropout is always off, micro-batches keep the order of the rollout, every step is logged, a
mixture-of-experts model gets no auxiliary loss, and a tokenizer's response template is left to `GRPOTrainer`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cache, partial
from statistics import fmean
from typing import Any

import torch
from peft import PeftConfig
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase, TrainerState, set_seed

from .advantages import Groups, TokenGroups, grpo_advantages, is_flat, rloo_advantages, total_reward
from .config import Config, RLOOConfig
from .logprobs import Tokens, Weights, completion_logits, precision_of, token_log_probs
from .losses import LOSS_TYPES, LossInputs
from .metrics import length_metrics, log_objective, log_policy, reward_metrics, update_metrics
from .model import build_model, build_optimizer, build_schedule, count_steps, to_device
from .objective import adapted_entropy_coef, grpo_loss, rloo_loss, sampler_correction
from .prompts import Row, encode_prompt, prompt_batches, stop_token_ids, truncated
from .rollout import Batch, Trajectory, from_rollout_func
from .sampling import Sampler, cut_at_stop, generate, kept_log_mass, sample_seed

RewardFunc = Callable[..., Any]


@dataclass
class LoopState:
    """With the weights and the optimizer, all that passes from one step to the next."""

    entropy_coef: float = 0.0
    applied_entropy_coef: float = 0.0  # An adaptive coefficient applies only while the entropy is under its target.
    rollouts_taken: int = 0
    rollout: Batch | None = None
    unused: list[list[int]] = field(default_factory=list)  # The rows of each micro-batch that it has yet to give


class Trainer:
    """GRPO on one device, or RLOO if `args` is an `RLOOConfig`."""

    def __init__(
        self,
        model: str | PreTrainedModel,
        reward_funcs: RewardFunc | list[RewardFunc],
        args: Config | RLOOConfig,
        train_dataset: Sequence[Row],
        *,
        processing_class: PreTrainedTokenizerBase | None = None,
        peft_config: PeftConfig | None = None,
        sampler: Sampler | None = None,
        rollout_func: Callable[[list[Any], Any], dict[str, Any]] | None = None,
    ) -> None:
        self.reward_funcs = reward_funcs if isinstance(reward_funcs, list) else [reward_funcs]
        self.reward_names = [getattr(func, "__name__", str(index)) for index, func in enumerate(self.reward_funcs)]
        self.reward_weights_F = torch.tensor(args.reward_weights or [1] * len(self.reward_funcs), dtype=torch.float64)
        if len(self.reward_weights_F) != len(self.reward_funcs):
            raise ValueError(f"reward_weights needs one weight for each of the {len(self.reward_funcs)} functions.")
        if isinstance(args, Config) and type(self).loss is Trainer.loss and args.loss_type not in LOSS_TYPES:
            raise ValueError(f"loss_type must be one of {list(LOSS_TYPES)}.")

        set_seed(args.seed)
        self.args, self.train_dataset, self.rollout_func = args, train_dataset, rollout_func
        self.batches = self.prompt_batches()
        self.model = self.prepare_model(model, peft_config)
        self.processing_class = processing_class or AutoTokenizer.from_pretrained(self.model.config.name_or_path)
        is_chat = not isinstance(next(iter(train_dataset))["prompt"], str)
        self.stop_ids = stop_token_ids(self.model, self.processing_class, is_chat)
        self.sampler = sampler or partial(generate, self.model, args, self.stop_ids)

        self.weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        # The reference policy is the model as it arrived. With LoRA this copies the adapter alone.
        self.ref_weights = {name: weight.detach().clone() for name, weight in self.weights.items() if args.beta}
        steps = args.max_steps if args.max_steps > 0 else count_steps(len(train_dataset), args)
        self.optimizer = build_optimizer(list(self.weights.values()), args)
        self.schedule = build_schedule(self.optimizer, steps, args)
        self.state, self.loop = TrainerState(max_steps=steps), LoopState()
        if isinstance(args, Config):
            self.loop = LoopState(args.entropy_coef, 0.0 if args.use_adaptive_entropy else args.entropy_coef)
        self.rollout_metrics: dict[str, list[float]] = defaultdict(list)

    def train(self, on_step_end: Callable[[dict[str, float]], None] | None = None) -> None:
        while self.state.global_step < self.state.max_steps:
            metrics = self.step()
            if on_step_end:
                on_step_end(metrics)

    @torch.no_grad()
    def roll_out(self) -> Batch:
        """Everything that stays fixed while a rollout is trained on."""
        args = self.args

        # 1. Sample a group of completions for each prompt.
        trajectories = self.sample_groups()

        # 2. Reward each completion.
        groups = self.reward_groups(trajectories)
        if args.dynamic_sampling_tries:
            groups = self.replace_flat_groups(groups)
            trajectories = [trajectory for group in groups for trajectory in group]
        rewards_PGF = rewards_of(groups)

        # The tokens that count in the loss
        prompt_ids = [trajectory.prompt_ids for trajectory in trajectories]
        completion_ids = [trajectory.completion_ids for trajectory in trajectories]
        mask_BT = pad_sequence([torch.tensor(each.mask).bool() for each in trajectories], batch_first=True)
        if args.mask_truncated_completions:
            finished_B = torch.tensor([tokens[-1] in self.stop_ids for tokens in completion_ids])
            mask_BT &= finished_B[:, None]
            if not args.truncated_in_baseline:
                rewards_PGF.flatten(0, 1)[~finished_B] = torch.nan

        # Two of stage 4's log-probs are fixed: those of the policy that sampled, and of the reference policy.
        old_BT = self.fixed_log_probs(prompt_ids, completion_ids)
        ref_BT = self.fixed_log_probs(prompt_ids, completion_ids, self.ref_weights) if args.beta else old_BT
        sampler_BT = self.sampler_log_probs(trajectories, old_BT)

        # A variant may drop some completions. The stock trainer keeps all.
        def by_group(values_BT: Tensor) -> Tensor:
            return values_BT.cpu().unflatten(0, (len(groups), -1))

        tokens_BT = pad_sequence(list(map(torch.tensor, completion_ids)), batch_first=True, padding_value=-1)
        lengths_PG = mask_BT.sum(dim=1).view(len(groups), -1)
        kl_PG = torch.where(mask_BT, (old_BT - ref_BT).cpu(), 0).sum(dim=1).view_as(lengths_PG)
        seen = TokenGroups(
            *(rewards_PGF, self.reward_weights_F, lengths_PG, kl_PG),
            *(by_group(tokens_BT), by_group(mask_BT), by_group(old_BT), by_group(ref_BT)),
            old_entropy_PGT=cache(lambda: by_group(self.fixed_log_probs(prompt_ids, completion_ids, entropies=True))),
            kept_PG=torch.ones_like(lengths_PG, dtype=torch.bool),
        )
        seen.kept_PG = self.selection(seen)
        kept_B, kept_BT = seen.kept_PG.flatten(), mask_BT & seen.kept_PG.reshape(-1, 1)
        mask_BT = (mask_BT if args.dropped_in_loss == "zeroed" else kept_BT).to(old_BT.device)
        if not args.dropped_in_baseline:
            rewards_PGF[~seen.kept_PG] = torch.nan

        # 3. Compare each completion with its group. A variant may then give each token an advantage of its own.
        advantages_B = self.advantages(Groups(rewards_PGF, self.reward_weights_F, lengths_PG, kl_PG)).flatten()
        advantages_B = torch.where(kept_B, advantages_B.cpu(), 0)
        batch = Batch(prompt_ids, completion_ids, advantages_B.to(old_BT), mask_BT, old_BT, ref_BT, sampler_BT)
        batch.kept_fraction = max(int(kept_B.sum()), 1) / len(kept_B) if args.dropped_in_loss == "removed" else 1.0
        if (advantages_PGT := self.token_advantages(seen, advantages_B.view_as(lengths_PG))) is not None:
            batch.token_advantages_BT = torch.where(kept_BT, advantages_PGT.reshape(kept_BT.shape), 0).to(old_BT)
        return batch

    def step(self) -> dict[str, float]:
        """One update of the weights."""
        args, loop, logged = self.args, self.loop, []
        self.optimizer.zero_grad()
        for _ in range(args.gradient_accumulation_steps):
            if not (loop.rollout and loop.unused):  # A rollout that outlasts its step is then off-policy.
                loop.rollout = self.roll_out()
                loop.unused = self.micro_batch_rows()
            batch = loop.rollout.take(loop.unused.pop(0))

            # 4. The log-probs of the current policy
            log_probs_BT, entropy_BT = self.log_probs(batch.prompt_ids, batch.completion_ids)

            # 5. The loss, and this micro-batch's part of the gradient
            inputs = LossInputs(
                log_probs_BT=log_probs_BT,
                entropy_BT=entropy_BT,
                old_log_probs_BT=batch.old_log_probs_BT,
                ref_log_probs_BT=batch.ref_log_probs_BT,
                sampler_log_probs_BT=batch.sampler_log_probs_BT,
                advantages_B=batch.advantages_B,
                mask_BT=batch.mask_BT,
                mean_tokens=max(int(loop.rollout.mask_BT.sum()), 1) / args.micro_batches_per_rollout,
                entropy_coef=loop.applied_entropy_coef,
                token_advantages_BT=batch.token_advantages_BT,
                kept_fraction=batch.kept_fraction,
            )
            inputs.correction = sampler_correction(inputs, args) if isinstance(args, Config) else None
            loss = self.loss(inputs)
            (loss / args.gradient_accumulation_steps).backward()
            logged.append(self.micro_batch_metrics(inputs, loss))

        # 6. The step
        grad_norm, learning_rate = self.clip_gradients(), self.schedule.get_last_lr()[0]
        self.update(grad_norm, logged)
        self.schedule.step()
        self.state.global_step += 1
        if args.sync_ref_model and self.state.global_step % args.ref_model_sync_steps == 0:
            for name, weight in self.ref_weights.items():  # TR-DPO, arXiv:2404.09656
                weight.lerp_(self.weights[name].detach(), args.ref_model_mixup_alpha)

        metrics = {"grad_norm": grad_norm, "learning_rate": learning_rate, "step": self.state.global_step}
        metrics |= {"entropy_coef": loop.entropy_coef} if "bonus_entropy" in logged[0] else {}
        metrics |= update_metrics(logged, args.metrics_by_micro_batch)
        metrics |= {name: fmean(values) for name, values in self.rollout_metrics.items()}
        self.rollout_metrics.clear()
        self.state.log_history.append(metrics)
        return metrics

    # The stages, in the same order. Each is a method so that a subclass can replace it.

    def prepare_model(self, model: str | PreTrainedModel, peft_config: PeftConfig | None) -> PreTrainedModel:
        model = build_model(model, peft_config)
        if torch.accelerator.is_available() and not self.args.use_cpu and model.device.type == "cpu":
            to_device(model, torch.accelerator.current_accelerator())
        return model

    def prompt_batches(self) -> Iterator[list[Row]]:
        return prompt_batches(
            self.train_dataset, self.args.prompts_per_rollout, self.args.shuffle_dataset, self.args.seed
        )

    def sample_groups(self) -> list[Trajectory]:
        rows = [row for row in next(self.batches) for _ in range(self.args.num_generations)]
        return self.run_episodes(rows) if self.rollout_func else self.sample(rows)

    def sample(self, rows: list[Row]) -> list[Trajectory]:
        args, size = self.args, self.args.num_generations
        prompt_ids = [encode_prompt(self.processing_class, row["prompt"], args.chat_template_kwargs) for row in rows]
        if limit := args.max_prompt_length:
            cut = [len(ids) > limit for ids in prompt_ids[::size]]
            self.log_rollout({"prompts/truncated": sum(cut), "prompts/truncated_ratio": fmean(cut)})
            protected = set(args.protected_tokens or [])
            prompt_ids = [truncated(ids, limit, protected, index // size) for index, ids in enumerate(prompt_ids)]
        seeds = [sample_seed(args.seed, self.loop.rollouts_taken, *divmod(index, size)) for index in range(len(rows))]
        trajectories = []
        for row, prompt, raw in zip(rows, prompt_ids, self.generate(prompt_ids, seeds), strict=True):
            tokens = cut_at_stop(raw[: args.max_completion_length], self.stop_ids)
            sampler_log_probs = list(getattr(raw, "log_probs", []))[: len(tokens)]
            trajectories.append(Trajectory(row, prompt, tokens, [1] * len(tokens), sampler_log_probs))
        return trajectories

    def generate(self, prompt_ids: Tokens, seeds: list[int]) -> Tokens:
        with precision_of(self.model, self.args.bf16):
            return self.sampler(prompt_ids, seeds)

    def run_episodes(self, rows: list[Row]) -> list[Trajectory]:
        assert self.rollout_func
        return from_rollout_func(self.rollout_func([deepcopy(row["prompt"]) for row in rows], self), rows)

    def reward_groups(self, trajectories: list[Trajectory]) -> list[list[Trajectory]]:
        size = self.args.num_generations
        texts = self.processing_class.batch_decode([t.completion_ids for t in trajectories], skip_special_tokens=True)
        for trajectory, rewards in zip(trajectories, self.reward(trajectories, texts), strict=True):
            trajectory.rewards = rewards
        groups = [trajectories[start : start + size] for start in range(0, len(trajectories), size)]
        self.loop.rollouts_taken += 1

        lengths = [sum(map(bool, each.mask)) for each in trajectories]
        self.state.num_input_tokens_seen += sum(len(each.prompt_ids) for each in trajectories) + sum(lengths)
        self.rollout_metrics["num_tokens"] = [self.state.num_input_tokens_seen]
        self.log_rollout(
            length_metrics(lengths, [each.completion_ids[-1] in self.stop_ids for each in trajectories])
            | reward_metrics(self.reward_names, rewards_of(groups), self.reward_weights_F)
        )
        return groups

    def reward(self, trajectories: list[Trajectory], texts: list[str]) -> list[list[float]]:
        """By TRL's convention: a list for each column, and a chat's completion as a message."""
        columns = {name: [each.row.get(name) for each in trajectories] for name in trajectories[0].row}
        columns["prompts"] = columns.pop("prompt")
        columns["completions"] = [
            text if isinstance(prompt, str) else [{"role": "assistant", "content": text}]
            for prompt, text in zip(columns["prompts"], texts, strict=True)
        ]
        columns["completion_ids"] = [each.completion_ids for each in trajectories]
        # Cell by cell, as a group's rows are one object, and a function may edit what it gets.
        copies = ({name: list(map(deepcopy, cells)) for name, cells in columns.items()} for _ in self.reward_funcs)
        results = [func(**next(copies), trainer_state=self.state) for func in self.reward_funcs]
        for name, result in zip(self.reward_names, results, strict=True):
            if len(result) != len(texts):
                raise ValueError(f"The reward {name} gave {len(result)} values for {len(texts)} completions.")
        return [[math.nan if r is None else float(r) for r in rewards] for rewards in zip(*results, strict=True)]

    def replace_flat_groups(self, groups: list[list[Trajectory]]) -> list[list[Trajectory]]:
        """DAPO's dynamic sampling (arXiv:2503.14476): a group of equal rewards gives way to one that is not."""

        def find(among: list[list[Trajectory]], flat: bool) -> list[int]:
            flat_P = is_flat(total_reward(rewards_of(among), self.reward_weights_F))
            return [index for index in range(len(among)) if flat_P[index] == flat]

        tries = 0
        while (flat := find(groups, flat=True)) and tries < self.args.dynamic_sampling_tries:
            more, tries = self.reward_groups(self.sample_groups()), tries + 1
            for old, new in zip(flat, find(more, flat=False), strict=False):
                groups[old] = more[new]
        self.log_rollout({"dynamic_sampling/tries": tries, "dynamic_sampling/flat_groups_left": len(flat)})
        return groups

    def selection(self, groups: TokenGroups) -> Tensor:
        """Which completions to train on. By `dropped_in_loss`, the others are "removed" from every normaliser,
        "masked" as a truncated one is, or "zeroed" in their advantage alone.
        """
        return groups.kept_PG

    def advantages(self, groups: Groups) -> Tensor:
        if isinstance(self.args, Config):
            return grpo_advantages(groups, self.args)
        if self.args.beta:
            self.log_rollout({"kl": (groups.kl_PG.sum() / groups.lengths_PG.sum().clamp(min=1)).item()})
        return rloo_advantages(groups, self.args)

    def token_advantages(self, groups: TokenGroups, advantages_PG: Tensor) -> Tensor | None:
        """One for each token, to take the place of its completion's in the loss."""
        return None

    def micro_batch_rows(self) -> list[list[int]]:
        rows_B = torch.arange(self.args.completions_per_rollout)
        return rows_B.view(-1, self.args.micro_batch_size).tolist() * self.args.num_iterations

    def log_probs(
        self, prompt_ids: Tokens, completion_ids: Tokens, weights: Weights = None, filtered: bool = False
    ) -> tuple[Tensor, Tensor]:
        """With the entropies. `filtered` gives them as a sampler has them: among the tokens that its filters keep."""
        logits_BTV, tokens_BT = completion_logits(self.model, prompt_ids, completion_ids, self.args.bf16, weights)
        log_probs_BT, entropy_BT = token_log_probs(logits_BTV, tokens_BT, self.args.temperature)
        if filtered:
            log_probs_BT = log_probs_BT - kept_log_mass(logits_BTV.flatten(0, 1), self.args).view_as(log_probs_BT)
        return log_probs_BT, entropy_BT

    def fixed_log_probs(
        self,
        prompt_ids: Tokens,
        completion_ids: Tokens,
        weights: Weights = None,
        filtered: bool = False,
        entropies: bool = False,
    ) -> Tensor:
        """Those of a whole rollout, or its entropies, a micro-batch at a time."""
        size = self.args.micro_batch_size
        parts = [slice(start, start + size) for start in range(0, len(prompt_ids), size)]
        found = [self.log_probs(prompt_ids[part], completion_ids[part], weights, filtered)[entropies] for part in parts]
        return pad_sequence([row_T for part_BT in found for row_T in part_BT], batch_first=True)

    def sampler_log_probs(self, trajectories: list[Trajectory], old_BT: Tensor) -> Tensor | None:
        """Those of a sampler such as vLLM, if it gives any, with the effect of its filters taken out."""
        args = self.args
        if not any(each.sampler_log_probs for each in trajectories):
            return None
        sampler_BT = pad_sequence([old_BT.new_tensor(each.sampler_log_probs) for each in trajectories], True)
        if args.top_k or args.top_p < 1 or args.min_p:  # Or an exact sampler's ratios would all be under 1.
            prompt_ids, completion_ids = [t.prompt_ids for t in trajectories], [t.completion_ids for t in trajectories]
            sampler_BT -= self.fixed_log_probs(prompt_ids, completion_ids, filtered=True) - old_BT
        return sampler_BT

    def loss(self, batch: LossInputs) -> Tensor:
        if isinstance(self.args, Config):
            return grpo_loss(batch, self.args)
        if batch.token_advantages_BT is not None:
            raise ValueError("RLOO takes a whole completion as the action, so it can have no token_advantages.")
        return rloo_loss(batch, self.args) / batch.kept_fraction

    def clip_gradients(self) -> float:
        return torch.nn.utils.clip_grad_norm_(self.weights.values(), self.args.max_grad_norm or math.inf).item()

    def update(self, grad_norm: float, logged: list[dict[str, Tensor]]) -> None:
        if not math.isfinite(grad_norm):
            raise FloatingPointError(f"The gradient of step {self.state.global_step + 1} is not finite.")
        self.optimizer.step()
        if isinstance(self.args, Config) and self.args.use_adaptive_entropy:
            loop, entropy = self.loop, update_metrics(logged, by_micro_batch=False)["bonus_entropy"]
            loop.entropy_coef, loop.applied_entropy_coef = adapted_entropy_coef(loop.entropy_coef, entropy, self.args)

    @torch.no_grad()
    def micro_batch_metrics(self, batch: LossInputs, loss: Tensor) -> dict[str, Tensor]:
        """Those of the stock objective, except where a subclass's `loss` has logged a value with `batch.log`."""
        by_the_loss = dict(batch.logged)
        log_policy(batch, loss, self.args)
        log_objective(batch, loss, self.args)
        return batch.logged | by_the_loss

    def log_rollout(self, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self.rollout_metrics[name].append(value)


def rewards_of(groups: list[list[Trajectory]]) -> Tensor:
    return torch.tensor([[trajectory.rewards for trajectory in group] for group in groups], dtype=torch.float64)
