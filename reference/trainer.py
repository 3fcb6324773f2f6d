"""The training loop: sample, reward, compare within each group, and step.

Departures from TRL: dropout is always off, micro-batches keep the order of the rollout, every step is logged, and
a mixture-of-experts model gets no auxiliary loss.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer, TrainerState, set_seed

from .advantages import group_advantages, total_reward
from .building import build_model, build_optimizer, build_schedule, count_steps
from .metrics import length_metrics, reward_metrics
from .objective import token_log_probs, token_losses, token_shares
from .precision import precision_of
from .prompts import encode_prompt, prompt_batches, stop_token_ids
from .rewards import RewardFunc, RewardFunctions
from .sampling import LocalSampler, Sampler, cut_at_stop, sample_seed
from .settings import GRPOConfig, check_dataset


@dataclass
class MicroBatch:
    prompt_ids: list[list[int]]
    completion_ids: list[list[int]]
    advantages_B: Tensor
    mask_BT: Tensor
    shares_BT: Tensor
    old_log_probs_BT: Tensor
    ref_log_probs_BT: Tensor


class GRPOTrainer:
    def __init__(
        self,
        model: Any,
        reward_funcs: RewardFunc | list[RewardFunc],
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        *,
        processing_class: Any = None,
        peft_config: Any = None,
        sampler: Sampler | None = None,
    ) -> None:
        self.args = args = args or GRPOConfig()
        prompts_per_rollout = args.completions_per_rollout // args.num_generations
        check_dataset(train_dataset, prompts_per_rollout)
        self.rewards = RewardFunctions(reward_funcs, args.reward_weights)
        self.batches = prompt_batches(train_dataset, prompts_per_rollout, args.shuffle_dataset, args.seed)

        set_seed(args.seed)
        self.model = build_model(model, peft_config, args)
        self.processing_class = processing_class or AutoTokenizer.from_pretrained(self.model.config.name_or_path)
        chat = not isinstance(train_dataset[0]["prompt"], str)
        self.stop_ids = stop_token_ids(self.model, self.processing_class, chat)
        self.sampler = sampler or LocalSampler(self.model, args, self.stop_ids)

        self.weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        # The reference policy is the model as it arrived. With LoRA this copies the adapter alone.
        self.ref_weights = {name: weight.detach().clone() for name, weight in self.weights.items() if args.beta}
        self.state = TrainerState(max_steps=count_steps(len(train_dataset) // prompts_per_rollout, args))
        self.optimizer = build_optimizer(list(self.weights.values()), args)
        self.schedule = build_schedule(self.optimizer, self.state.max_steps, args)

        self.rollouts_taken = 0
        self.rollout: list[MicroBatch] = []
        self.unused: Iterator[MicroBatch] = iter([])
        self.rollout_metrics: dict[str, list[float]] = defaultdict(list)

    def train(self, on_step_end: Callable[[dict[str, float]], None] | None = None) -> None:
        while self.state.global_step < self.state.max_steps:
            metrics = self.step()
            if on_step_end:
                on_step_end(metrics)

    def step(self) -> dict[str, float]:
        """One update of the weights."""
        args = self.args
        self.optimizer.zero_grad()
        total_loss, tokens = 0.0, 0
        sums: dict[str, float] = defaultdict(float)
        for _ in range(args.gradient_accumulation_steps):
            batch = self.next_micro_batch()
            log_probs_BT, entropy_BT = self.log_probs(batch.prompt_ids, batch.completion_ids)
            losses_BT, logged = token_losses(
                log_probs_BT, batch.old_log_probs_BT, batch.ref_log_probs_BT, batch.advantages_B, batch.mask_BT, args
            )
            # The shares are those of a whole rollout, and an update may take more or less than one.
            rollouts_per_update = args.gradient_accumulation_steps / args.micro_batches_per_rollout
            loss = (losses_BT * batch.shares_BT).sum() / rollouts_per_update
            loss.backward()

            total_loss += loss.item()
            tokens += int(batch.mask_BT.sum())
            for name, values_BT in (logged | {"entropy": entropy_BT}).items():
                sums[name] += values_BT[batch.mask_BT].sum().item()

        grad_norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), args.max_grad_norm or math.inf).item()
        if not math.isfinite(grad_norm):
            raise FloatingPointError(
                f"The gradient of step {self.state.global_step + 1} is not finite, so the step was not taken. "
                "Lower learning_rate, or check the scale of the rewards."
            )
        learning_rate = self.schedule.get_last_lr()[0]
        self.optimizer.step()
        self.schedule.step()

        self.state.global_step += 1
        metrics = {
            "step": self.state.global_step,
            "loss": total_loss,
            "grad_norm": grad_norm,
            "learning_rate": learning_rate,
        }
        metrics |= {name: total / max(tokens, 1) for name, total in sums.items()}
        metrics |= {name: fmean(values) for name, values in self.rollout_metrics.items()}
        self.rollout_metrics.clear()
        self.state.log_history.append(metrics)
        return metrics

    def next_micro_batch(self) -> MicroBatch:
        batch = next(self.unused, None)
        if batch is None:
            self.rollout = self.roll_out(next(self.batches))
            self.unused = iter(self.rollout * self.args.num_iterations)
            batch = next(self.unused)
        return batch

    @torch.no_grad()
    def roll_out(self, prompt_rows: list[dict[str, Any]]) -> list[MicroBatch]:
        """Sample a group for each prompt, and work out everything that stays fixed while it is trained on."""
        args, tokenizer, group_size = self.args, self.processing_class, self.args.num_generations
        rows = [row for row in prompt_rows for _ in range(group_size)]
        prompt_ids = [encode_prompt(tokenizer, row["prompt"], args.chat_template_kwargs) for row in rows]
        seeds = [sample_seed(args.seed, self.rollouts_taken, *divmod(index, group_size)) for index in range(len(rows))]
        self.rollouts_taken += 1

        with precision_of(self.model, args.bf16):
            raw = self.sampler(prompt_ids, seeds)
        if len(raw) != len(rows) or not all(raw):
            raise ValueError(f"The sampler must return {len(rows)} non-empty token lists, one for each prompt given.")
        completion_ids = [cut_at_stop(tokens[: args.max_completion_length], self.stop_ids) for tokens in raw]
        finished = [tokens[-1] in self.stop_ids for tokens in completion_ids]
        lengths = [len(tokens) for tokens in completion_ids]

        texts = tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        rewards_BF, logged = self.rewards(rows, texts, completion_ids, self.state)
        rewards_PG = total_reward(rewards_BF, self.rewards.weights_F).view(-1, group_size)
        advantages_B = group_advantages(rewards_PG, args.scale_rewards).flatten()
        logged |= length_metrics(lengths, finished) | reward_metrics(self.rewards.names, rewards_BF, rewards_PG)
        for name, value in logged.items():
            self.rollout_metrics[name].append(value)

        mask_BT = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        if args.mask_truncated_completions:
            mask_BT &= torch.tensor(finished)[:, None]
        shares_BT = token_shares(mask_BT.double(), args.loss_type, args.max_completion_length)

        rollout = []
        for start in range(0, len(rows), args.per_device_train_batch_size):
            part = slice(start, start + args.per_device_train_batch_size)
            sequences = prompt_ids[part], completion_ids[part]
            old_BT, _ = self.log_probs(*sequences)
            ref_BT = self.log_probs(*sequences, self.ref_weights)[0] if args.beta else old_BT
            width = old_BT.shape[1]
            mask, shares = mask_BT[part, :width].to(old_BT.device), shares_BT[part, :width].to(old_BT)
            rollout.append(MicroBatch(*sequences, advantages_B[part].to(old_BT), mask, shares, old_BT, ref_BT))
        return rollout

    def log_probs(
        self, prompt_ids: list[list[int]], completion_ids: list[list[int]], weights: dict[str, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The log-probs and entropies of the completions, with `weights` in place of the model's own if given."""
        # Padding goes on the right, where a causal model cannot see it and no position shifts.
        sequences = [torch.tensor(prompt + tokens) for prompt, tokens in zip(prompt_ids, completion_ids, strict=True)]
        ids_BL = pad_sequence(sequences, batch_first=True).to(self.model.device)
        # The logits at one position predict the token at the next.
        targets_BT = torch.tensor([[len(prompt)] for prompt in prompt_ids]) + torch.arange(
            max(map(len, completion_ids))
        )
        targets_BT = targets_BT.clamp(max=ids_BL.shape[1] - 1).to(ids_BL.device)
        rows_B1 = torch.arange(len(ids_BL), device=ids_BL.device)[:, None]
        with precision_of(self.model, self.args.bf16):
            inputs = {"input_ids": ids_BL, "use_cache": False}
            logits_BLV = torch.func.functional_call(self.model, weights or {}, kwargs=inputs).logits
            logits_BTV = logits_BLV[rows_B1, targets_BT - 1].float()
        return token_log_probs(logits_BTV, ids_BL[rows_B1, targets_BT], self.args.temperature)

    def save_model(self, output_dir: str | None = None) -> None:
        """Save the model, or its adapter alone, with the tokenizer."""
        self.model.save_pretrained(output_dir or self.args.output_dir)
        self.processing_class.save_pretrained(output_dir or self.args.output_dir)
