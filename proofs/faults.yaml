# Faults to plant in a fork of the reference: `old` occurs once in `file`, and becomes `new`.
# Each must be caught by its scenario at its stage. The stage `run` means that the fork raises.
# With `blind`, the fork also leaves out its own check of the vLLM server's log-probs.

A gradient half a percent too large:
  at: [objective/one-step, gradient, trainer.py]
  old: (loss / self.args.gradient_accumulation_steps).backward()
  new: (1.005 * loss / self.args.gradient_accumulation_steps).backward()
No optimizer step:
  at: [objective/one-step, update, trainer.py]
  old: "        self.optimizer.step()\n"
  new: ""
Weights turned to NaN:
  at: [objective/one-step, update, trainer.py]
  old: "        self.optimizer.step()\n"
  new: "        for w in self.weights.values(): w.data /= 0\n"
Logits not shifted:
  at: [objective/one-step, log-probs, scoring.py]
  old: targets_BT - 1 - length
  new: targets_BT - length
The stop token not trained on:
  at: [objective/one-step, masks, sampling.py]
  old: 'tokens[: index + 1]'
  new: 'tokens[: max(index, 1)]'
Tokens after the stop kept:
  at: [objective/one-step, masks, sampling.py]
  old: 'return tokens[: index + 1]'
  new: continue
A plain prompt without BOS:
  at: [masks/bos, masks, prompts.py]
  old: tokenizer(prompt)
  new: tokenizer(prompt, add_special_tokens=False)
Padding in the token count:
  at: [objective/dapo, loss, trainer.py]
  old: int(self.rollout.mask_BT.sum())
  new: self.rollout.mask_BT.numel()
One completion too few in the mean:
  at: [objective/grpo, gradient, losses.py]
  old: return len(batch.mask_BT) if
  new: return len(batch.mask_BT) - 1 if
Dr. GRPO without its constant:
  at: [objective/dr-grpo, loss, losses.py]
  old: " / config.max_completion_length"
  new: ""
Dr. GRPO over the padded width:
  at: [objective/dr-grpo-short, loss, losses.py]
  old: config.max_completion_length
  new: batch.mask_BT.shape[1]
BNPO over the rollout's tokens:
  at: [objective/bnpo, loss, losses.py]
  old: '"bnpo", by_micro_batch_token'
  new: '"bnpo", by_rollout_token'
CISPO's weight has a gradient:
  at: [objective/cispo, gradient, losses.py]
  old: importance_ratio(batch, config).detach()
  new: importance_ratio(batch, config)
CISPO capped at epsilon:
  at: [objective/cispo-default-cap, loss, settings.py]
  old: self.epsilon_high = 5.0
  new: self.epsilon_high = self.epsilon
SAPO with one temperature:
  at: [objective/sapo, loss, losses.py]
  old: config.sapo_temperature_neg
  new: config.sapo_temperature_pos
VESPO from the mean log-ratio:
  at: [objective/vespo, loss, losses.py]
  old: batch.sum_B1(log_w_BT)
  new: batch.mean_B1(log_w_BT)
VESPO's whole ratio has no floor:
  at: [objective/vespo-far-apart, loss, losses.py]
  old: (log_w_BT).clamp(math.log(1e-8), 20)
  new: (log_w_BT).clamp(max=20)
The unscored in the second normalisation:
  at: [rewards/normalize-then-sum-unscored, advantages, advantages.py]
  old: total_reward(each_PGF, groups.weights_F)
  new: total_reward(each_PGF, groups.weights_F).nan_to_num()
Tokens with no advantage logged as clipped:
  at: [metrics/flat-groups-clip, metrics, losses.py]
  old: (advantages_B1 < 0)
  new: (advantages_B1 <= 0)
The off-policy mask from a summed log-ratio:
  at: [objective/off-policy-mask, loss, objective.py]
  old: batch.mean_B1(drawn_BT
  new: batch.sum_B1(drawn_BT
LUSPO over the tokens:
  at: [objective/luspo, loss, losses.py]
  old: '"luspo", by_completion_sum'
  new: '"luspo", by_micro_batch_token'
Old log-probs taken afresh:
  at: [objective/clip, loss, losses.py]
  old: self.log_probs_BT - self.old_log_probs_BT
  new: self.log_probs_BT - self.log_probs_BT.detach()
Clipping in place of the minimum:
  at: [objective/clip, loss, losses.py]
  old: "torch.minimum(capped * advantages_B1, "
  new: (
epsilon_high ignored:
  at: [objective/clip-higher, loss, losses.py]
  old: ratio.clamp(lowest, highest)
  new: ratio.clamp(lowest, 2 - lowest)
The log-ratio clamped at 2:
  at: [objective/far-apart, loss, losses.py]
  old: self.old_log_probs_BT, 0)
  new: self.old_log_probs_BT, 0).clamp(-2, 2)
delta ignored:
  at: [objective/delta, loss, losses.py]
  old: config, config.delta)
  new: config)
A sequence ratio over the padded width:
  at: [objective/sequence-ratio, gradient, losses.py]
  old: batch.mean_B1(batch.log_ratio_BT)).exp()
  new: batch.log_ratio_BT.mean(1, keepdim=True)).exp()
A sequence's loss counted once under a token mean:
  at: [objective/sequence-ratio-dapo, loss, losses.py]
  old: batch.sum_B1(losses_BT).sum() / batch.mean_tokens
  new: (batch.sum_B1 if config.importance_sampling_level == "token" else batch.mean_B1)(losses_BT).sum() / batch.mean_tokens
KL corrected by the sequence's ratio:
  at: [objective/sequence-ratio-kl, gradient, objective.py]
  old: batch.log_ratio_BT.exp()
  new: (batch.log_ratio_BT if config.importance_sampling_level == "token" else batch.mean_B1(batch.log_ratio_BT)).exp()
The reference policy aliases the weights:
  at: [objective/kl, loss, trainer.py]
  old: weight.detach().clone()
  new: weight.detach()
KL's correction has no gradient:
  at: [objective/kl, gradient, objective.py]
  old: batch.log_ratio_BT.exp()
  new: batch.log_ratio_BT.exp().detach()
KL the wrong way round:
  at: [objective/kl, loss, objective.py]
  old: batch.ref_log_probs_BT - batch.log_probs_BT
  new: batch.log_probs_BT - batch.ref_log_probs_BT
KL always corrected:
  at: [objective/kl-uncorrected, gradient, objective.py]
  old: 'if config.use_bias_correction_kl:'
  new: 'if True:'
KL corrected when off-policy:
  at: [objective/kl-reused, loss, objective.py]
  old: 'if config.use_bias_correction_kl:'
  new: 'if config.use_bias_correction_kl or batch.log_ratio_BT.any():'
KL clamped at 10:
  at: [objective/kl-far-apart, loss, objective.py]
  old: config.kl_clamp)
  new: 10)
Good completions masked as off-policy:
  at: [objective/off-policy-mask, loss, objective.py]
  old: "(batch.advantages_B1 >= 0) | "
  new: ""
The off-policy mask on KL too:
  at: [objective/off-policy-mask-kl, loss, objective.py]
  old: "kl_term(batch, config)\n"
  new: "kl_term(batch, config) * near_policy(batch, config.off_policy_mask_threshold or 1e9)\n"
Padding in the entropy quantile:
  at: [objective/entropy-quantile, loss, objective.py]
  old: batch.entropy_BT[batch.mask_BT].quantile
  new: (batch.entropy_BT * batch.mask_BT).quantile
The entropy mask on KL too:
  at: [objective/entropy-quantile-kl, loss, objective.py]
  old: config.beta * kl_term
  new: chosen_BT * config.beta * kl_term
The entropy bonus has no gradient:
  at: [objective/entropy-bonus, gradient, objective.py]
  old: batch.entropy_BT[chosen_BT].sum()
  new: batch.entropy_BT[chosen_BT].sum().detach()
The bonus over all tokens' count:
  at: [objective/entropy-bonus-quantile, loss, objective.py]
  old: chosen_BT.sum().clamp
  new: batch.mask_BT.sum().clamp
The bonus of one token halved:
  at: [masks/one-token-alone, loss, objective.py]
  old: chosen_BT.sum().clamp(min=1)
  new: chosen_BT.sum().clamp(min=2)
The loss of one token halved:
  at: [masks/one-token-alone, gradient, losses.py]
  old: batch.sum_B1(losses_BT).sum() / batch.mask_BT.sum().clamp(min=1)
  new: batch.sum_B1(losses_BT).sum() / batch.mask_BT.sum().clamp(min=2)
An update scaled by accumulation over generation steps:
  at: [objective/rollout-over-two-steps, loss, trainer.py]
  old: max(int(self.rollout.mask_BT.sum()), 1) / self.args.micro_batches_per_rollout
  new: max(int(self.rollout.mask_BT.sum()), 1) / self.args.gradient_accumulation_steps
Two rollouts summed:
  at: [objective/two-rollouts-in-a-step, gradient, trainer.py]
  old: (loss / self.args.gradient_accumulation_steps).backward()
  new: (loss / self.args.micro_batches_per_rollout).backward()
Old log-probs kept only if a rollout outlasts a step:
  at: [objective/rollouts-across-steps, loss, trainer.py]
  old: "            batch.old_log_probs_BT,"
  new: "            batch.old_log_probs_BT if self.args.micro_batches_per_rollout * self.args.num_iterations > self.args.gradient_accumulation_steps else log_probs_BT.detach(),"
Each micro-batch reused at once:
  at: [objective/reused-in-turn, masks, trainer.py]
  old: self.unused = self.micro_batch_rows()
  new: self.unused = sorted(self.micro_batch_rows())
The reference policy is the adapter off:
  at: [objective/lora-kl, loss, trainer.py]
  old: weight.detach().clone()
  new: weight.detach() * ("lora" not in name)
The reference mixed by 1 - alpha:
  at: [objective/sync-reference, loss, trainer.py]
  old: args.ref_model_mixup_alpha
  new: 1 - args.ref_model_mixup_alpha
The reference synced a step early:
  at: [objective/sync-reference, loss, trainer.py]
  old: args.ref_model_sync_steps == 0
  new: args.ref_model_sync_steps == 1
The bonus applied above the target:
  at: [objective/adaptive-entropy, loss, objective.py]
  old: config.entropy_coef_min), 0.0
  new: config.entropy_coef_min), coef
The off-policy mask on the bonus too:
  at: [objective/everything, loss, objective.py]
  old: "        losses_BT = losses_BT * near_policy("
  new: "        chosen_BT = chosen_BT & near_policy(batch, config.off_policy_mask_threshold)\n        losses_BT = losses_BT * near_policy("
A small gradient scaled up to the limit:
  at: [objective/small-gradient, update, trainer.py]
  old: "        self.optimizer.step()\n"
  new: "        for w in self.weights.values(): w.grad *= max((args.max_grad_norm or 0) / (grad_norm or 1), 1)\n        self.optimizer.step()\n"
No gradient clipping:
  at: [objective/gradient-clipping, update, trainer.py]
  old: args.max_grad_norm or math.inf
  new: math.inf
The schedule stepped first:
  at: [objective/schedule, update, trainer.py]
  old: "        self.optimizer.step()\n"
  new: "        self.schedule.step()\n        self.optimizer.step()\n"
Norms and biases decay:
  at: [objective/adamw, update, building.py]
  old: '"weight_decay": 0.0'
  new: '"weight_decay": config.weight_decay'
Adam for AdamW:
  at: [objective/adamw, update, building.py]
  old: torch.optim.AdamW
  new: torch.optim.Adam
A gradient a quarter too large in bf16:
  at: [objective/bf16, gradient, trainer.py]
  old: (loss / self.args.gradient_accumulation_steps).backward()
  new: ((1 + self.args.bf16 / 4) * loss / self.args.gradient_accumulation_steps).backward()
Weights kept in bf16:
  at: [objective/bf16-small-step, update, trainer.py]
  old: "        self.optimizer.step()\n"
  new: "        self.optimizer.step()\n        for w in self.weights.values(): w.data = w.data.bfloat16().float() if args.bf16 else w.data\n"
RLOO's baseline over the whole group:
  at: [objective/rloo, advantages, rloo.py]
  old: rewards_PG) / others_P1
  new: rewards_PG) / (others_P1 + 1)
RLOO clipped by token:
  at: [objective/rloo-clip, loss, rloo.py]
  old: clip(batch.sum_B1(batch.log_ratio_BT).exp(), batch, config).mean()
  new: (batch.sum_B1(clip(batch.log_ratio_BT.exp(), batch, config) + batch.advantages_B1) - batch.advantages_B1).mean()
RLOO's penalty as a mean:
  at: [objective/rloo-kl, advantages, rloo.py]
  old: config.beta * groups.kl_PG
  new: config.beta * groups.kl_PG / groups.lengths_PG.clamp(min=1)
Variance over n:
  at: [rewards/scale-group, advantages, advantages.py]
  old: (count - correction).clamp
  new: count.clamp
The batch's spread taken after centring:
  at: [rewards/scale-batch, advantages, advantages.py]
  old: divisor(rewards_PG.flatten(), config)
  new: divisor(advantages_PG.flatten(), config)
'''none'' still scales':
  at: [rewards/scale-none, advantages, advantages.py]
  old: scale_rewards == "group"
  new: scale_rewards != "batch"
Weights ignored:
  at: [rewards/weights, rewards, advantages.py]
  old: (rewards_xF * weights_F)
  new: rewards_xF
Weights made to sum to 1:
  at: [rewards/weights, advantages, advantages.py]
  old: total_reward(self.rewards_PGF, self.weights_F)
  new: total_reward(self.rewards_PGF, self.weights_F / self.weights_F.sum())
None counted as zero:
  at: [rewards/unscored, rewards, advantages.py]
  old: unscored, torch.nan
  new: unscored, 0
The unscored in the batch's spread:
  at: [rewards/mostly-unscored, advantages, advantages.py]
  old: divisor(rewards_PG.flatten(), config)
  new: divisor(rewards_PG.flatten().nan_to_num(), config)
One None unscores a completion:
  at: [rewards/partly-scored, rewards, advantages.py]
  old: isnan().all(dim=-1)
  new: isnan().any(dim=-1)
No second normalisation:
  at: [rewards/normalize-then-sum, advantages, advantages.py]
  old: standardized(total_reward(each_PGF, groups.weights_F), config)
  new: total_reward(each_PGF, groups.weights_F)
Equal rewards get an advantage:
  at: [rewards/flat-group, advantages, advantages.py]
  old: return advantages_PG.nan_to_num(nan=0.0)
  new: return advantages_PG.where(std(rewards_PG) > 1e-9, 1).nan_to_num(nan=0.0)
Another epsilon:
  at: [rewards/tiny-spread, advantages, advantages.py]
  old: + config.std_epsilon
  new: + 1e-6
One-pass variance in fp32:
  at: [rewards/large-offset, advantages, advantages.py]
  old: centred(values, dim).square().nansum(dim=dim, keepdim=True) /
  new: (values.float().square().nansum(dim, keepdim=True) - values.float().nansum(dim, keepdim=True).square() / count).clamp(min=0) /
Advantages clipped at 2:
  at: [rewards/outlier, advantages, advantages.py]
  old: return advantages_PG.nan_to_num(nan=0.0)
  new: return advantages_PG.nan_to_num(nan=0.0).clamp(-2, 2)
Special tokens in the rewarded text:
  at: [rewards/text, rewards, trainer.py]
  old: skip_special_tokens=True
  new: skip_special_tokens=False
No KL where the advantage is zero:
  at: [rewards/flat-group-kl, loss, objective.py]
  old: config.beta * kl_term
  new: (batch.advantages_B1 != 0) * config.beta * kl_term
Groups found by their prompt's text:
  at: [rewards/repeated-prompt, advantages, trainer.py]
  old: "        advantages_B = self.advantages("
  new: "        if all(ids == prompt_ids[0] for ids in prompt_ids): rewards_PGF = rewards_PGF.flatten(0, 1)[None]\n        advantages_B = self.advantages("
A baseline for each micro-batch:
  at: [rewards/large-group, advantages, trainer.py]
  old: (-1, group_size))
  new: (-1, min(group_size, args.per_device_train_batch_size)))
A stream read again from its start for each rollout:
  at: [rewards/streamed, masks, data.py]
  old: "                batch = []\n"
  new: "                batch = []\n                break\n"
The unscored in RLOO's count:
  at: [rewards/rloo-unscored, advantages, rloo.py]
  old: (~rewards_PG.isnan()).sum(dim=1, keepdim=True) - 1
  new: rewards_PG.shape[1] - 1
RLOO's rewards clipped after the penalty:
  at: [rewards/rloo-normalised, advantages, rloo.py]
  old: "    others_P1 ="
  new: "    rewards_PG = rewards_PG.clamp(*config.reward_clip_range or (-1e9, 1e9))\n    others_P1 ="
Scoring without the temperature:
  at: [logprobs/temperature, log-probs, scoring.py]
  old: (logits_BTV / temperature)
  new: logits_BTV
The reference policy without the temperature:
  at: [logprobs/temperature-old-and-reference, loss, scoring.py]
  old: config.temperature)
  new: 1 if weights else config.temperature)
The old policy without the temperature:
  at: [logprobs/temperature-old-and-reference, loss, scoring.py]
  old: config.temperature)
  new: config.temperature if weights or torch.is_grad_enabled() else 1)
top-k in the scoring:
  at: [logprobs/unfiltered, log-probs, scoring.py]
  old: length].float()
  new: length].float(); logits_BTV = logits_BTV - 9 * (logits_BTV < logits_BTV.topk(config.top_k or logits_BTV.shape[-1]).values[..., -1:])
Positions from 1:
  at: [logprobs/gpt2, log-probs, scoring.py]
  old: '"use_cache": False'
  new: '"use_cache": False, "position_ids": torch.arange(length)[None] + 1'
Positions kept in bf16:
  at: [logprobs/long-completions, log-probs, scoring.py]
  old: '"use_cache": False'
  new: '"use_cache": False, "attention_mask": torch.ones_like(ids_BL), "position_ids": torch.arange(length)[None].bfloat16().long()'
Token ids kept in 16 bits:
  at: [logprobs/large-vocabulary, log-probs, scoring.py]
  old: tokens_BT[..., None]
  new: tokens_BT[..., None] % 65536
Only the last 1,024 tokens attended to:
  at: [logprobs/long-and-large, log-probs, scoring.py]
  old: '"use_cache": False'
  new: '"use_cache": False, "attention_mask": (torch.arange(length) >= length - 1024).expand_as(ids_BL)'
Dropout left on:
  at: [logprobs/dropout, log-probs, building.py]
  old: model.eval()
  new: model.train()
Dropout left on in the embeddings:
  at: [logprobs/dropout-disabled, log-probs, building.py]
  old: return model.eval()
  new: return [each.train(name.endswith(".drop")) for name, each in model.named_modules()][0]
Only dropout layers turned off:
  at: [logprobs/attention-dropout-disabled, log-probs, building.py]
  old: return model.eval()
  new: return [each.train(not isinstance(each, torch.nn.Dropout)) for each in model.modules()][0]
Only the tokenizer's EOS stops:
  at: [masks/every-stop-token, masks, prompts.py]
  old: '*(declared if isinstance(declared, list) else [declared])'
  new: ""
BOS twice in a chat:
  at: [masks/chat, masks, prompts.py]
  old: tokenizer(text, add_special_tokens=False)
  new: tokenizer(text)
The end of a turn does not stop:
  at: [masks/end-of-turn, masks, prompts.py]
  old: "    if chat:"
  new: "    if False:"
Truncation judged by length:
  at: [masks/truncated, masks, trainer.py]
  old: tokens[-1] in self.stop_ids
  new: len(tokens) < args.max_completion_length
Tokens counted before the truncation mask:
  at: [masks/truncated, loss, trainer.py]
  old: int(self.rollout.mask_BT.sum())
  new: sum(map(len, self.rollout.completion_ids))
KL on masked completions:
  at: [masks/truncated-kl, loss, objective.py]
  old: "    return loss\n"
  new: "    return loss + config.beta * (batch.ref_log_probs_BT - batch.log_probs_BT)[~batch.mask_BT.any(1)].square().sum() / 50\n"
0/0 when everything is masked:
  at: [masks/all-truncated, loss, trainer.py]
  old: max(int(self.rollout.mask_BT.sum()), 1)
  new: self.rollout.mask_BT.sum()
Empty completions left out of the mean:
  at: [masks/truncated-per-completion, loss, losses.py]
  old: if config.empty_in_mean
  new: if False
A quantile of no tokens:
  at: [masks/all-truncated-micro-batch, run, objective.py]
  old: " or not batch.mask_BT.any()"
  new: ""
A sampled pad token masked:
  at: [masks/sampled-pad, masks, trainer.py]
  old: "        if args.mask_truncated_completions:\n"
  new: "        mask_BT &= pad_sequence([torch.tensor(t) for t in completion_ids], True) != 0\n        if args.mask_truncated_completions:\n"
Attention masked by the pad id:
  at: [masks/eos-in-prompt, log-probs, scoring.py]
  old: '"use_cache": False'
  new: '"use_cache": False, "attention_mask": ids_BL != model.config.pad_token_id'
A completion needs two tokens to count:
  at: [masks/one-token, masks, trainer.py]
  old: "        if args.mask_truncated_completions:\n"
  new: "        mask_BT &= mask_BT.shape[1] > 1\n        if args.mask_truncated_completions:\n"
Padding masked after the ratio's exp():
  at: [masks/overflow-in-padding, run, losses.py]
  old: torch.where(self.mask_BT, self.log_probs_BT - self.old_log_probs_BT, 0)
  new: self.log_probs_BT - self.old_log_probs_BT
Padding masked after KL's exp():
  at: [masks/overflow-in-padding, run, objective.py]
  old: torch.where(batch.mask_BT, batch.ref_log_probs_BT - batch.log_probs_BT, 0)
  new: batch.ref_log_probs_BT - batch.log_probs_BT
env_mask ignored:
  at: [masks/tool-tokens, masks, rollouts.py]
  old: "result.get(\"env_mask\") or "
  new: ""
Tool tokens in a completion's length:
  at: [masks/tool-tokens-in-ratio, loss, losses.py]
  old: self.mask_BT.sum(dim=1, keepdim=True).clamp(min=1)
  new: (self.mask_BT.flip(1).cumsum(1) > 0).sum(dim=1, keepdim=True).clamp(min=1)
Tool tokens masked after the ratio's exp():
  at: [masks/overflow-in-tool-tokens, run, losses.py]
  old: torch.where(self.mask_BT, self.log_probs_BT
  new: torch.where(self.mask_BT.flip(1).cumsum(1).flip(1) > 0, self.log_probs_BT
Tool tokens masked after KL's exp():
  at: [masks/overflow-in-tool-tokens, run, objective.py]
  old: torch.where(batch.mask_BT, batch.ref
  new: torch.where(batch.mask_BT.flip(1).cumsum(1).flip(1) > 0, batch.ref
RLOO's penalty on masked completions:
  at: [masks/rloo-truncated, metrics, trainer.py]
  old: torch.where(mask_BT, (old
  new: torch.where(pad_sequence([torch.tensor(m).bool() for m in masks], True), (old
A normaliser that follows max_completion_length:
  at: [invariance/padding, loss, losses.py]
  old: / batch.mean_tokens
  new: / batch.mean_tokens * config.max_completion_length / 8
The loss masked by the pad id:
  at: [invariance/pad-is-eos, masks, trainer.py]
  old: "        if args.mask_truncated_completions:\n"
  new: "        mask_BT &= pad_sequence([torch.tensor(t) for t in completion_ids], True) != self.processing_class.pad_token_id\n        if args.mask_truncated_completions:\n"
Groups read across, and not along:
  at: [invariance/row-order, advantages, trainer.py]
  old: kl_PG)).flatten()
  new: kl_PG)).T.flatten()
A mean of micro-batch means:
  at: [invariance/micro-batches-dapo, loss, losses.py]
  old: '"dapo", by_rollout_token'
  new: '"dapo", by_micro_batch_token'
A mean over whole groups only:
  at: [invariance/micro-batches-grpo, gradient, losses.py]
  old: return len(batch.mask_BT) if
  new: return max(len(batch.mask_BT), config.num_generations) if
Divided twice by the accumulation:
  at: [invariance/micro-batches-dr-grpo, gradient, trainer.py]
  old: (loss / self.args.gradient_accumulation_steps).backward()
  new: (loss / self.args.gradient_accumulation_steps**2).backward()
The clipped share inverted:
  at: [metrics/logged-values, metrics, metrics.py]
  old: 1 - fmean(finished)
  new: fmean(finished)
The unscored in a logged mean:
  at: [metrics/unscored, metrics, metrics.py]
  old: rewards_B.nanmean()
  new: rewards_B.nan_to_num().mean()
Flatness judged over the rollout:
  at: [metrics/flat-groups, metrics, metrics.py]
  old: (std(totals_PG) <
  new: (std(totals_PG.flatten()) <
The norm logged after clipping:
  at: [metrics/micro-batches, metrics, trainer.py]
  old: '"grad_norm": grad_norm'
  new: '"grad_norm": min(grad_norm, args.max_grad_norm or math.inf)'
Clipped completions weighted by length:
  at: [metrics/sequence-ratio, metrics, losses.py]
  old: _mean", clipped)
  new: _mean", clipped.expand_as(batch.mask_BT))
The applied coefficient logged:
  at: [metrics/entropy-bonus, metrics, trainer.py]
  old: '["entropy_coef"] = self.entropy_coef'
  new: '["entropy_coef"] = self.applied_entropy_coef'
Bad tokens logged as capped:
  at: [metrics/cispo, metrics, losses.py]
  old: (ratio > cap) & (batch.advantages_B1 > 0)
  new: ratio > cap
VESPO's weight logged by token:
  at: [metrics/vespo, metrics, losses.py]
  old: mean", weight_B1)
  new: mean", weight_B1.expand_as(batch.mask_BT))
RLOO's KL logged by completion:
  at: [metrics/rloo, metrics, rloo.py]
  old: groups.kl_PG.sum() / groups.lengths_PG.sum().clamp(min=1)
  new: groups.kl_PG.mean()
The optimizer not resumed:
  at: [resume/between-rollouts, update, resuming.py]
  old: "    load_moments(trainer.optimizer, state[\"moments\"])\n"
  new: ""
The data replayed on resume:
  at: [resume/between-rollouts, masks, resuming.py]
  old: islice(trainer.batches, trainer.rollouts_taken)
  new: '[]'
The resumed weights taken as the reference:
  at: [resume/lora, loss, resuming.py]
  old: state[kind][name]
  new: state["weights"][name]
The rollout in use not resumed:
  at: [resume/reused-rollout, masks, resuming.py]
  old: "\"unused\", "
  new: ""
The synced reference not resumed:
  at: [resume/synced-reference, loss, resuming.py]
  old: 'for kind in ("weights", "ref_weights"):'
  new: 'for kind in ("weights",):'
The entropy coefficient not resumed:
  at: [resume/adaptive-entropy, loss, resuming.py]
  old: ', "entropy_coef", "applied_entropy_coef"'
  new: ""
Sampling without the temperature:
  at: [sampling/temperature, sampling, sampling.py]
  old: logits_GV, config.temperature, config.top_k,
  new: logits_GV, 1, config.top_k,
A top-k of 50 by default:
  at: [sampling/temperature, sampling, sampling.py]
  old: logits_GV, config.temperature, config.top_k,
  new: logits_GV, config.temperature, config.top_k or 50,
One seed for a group:
  at: [sampling/temperature, sampling, sampling.py]
  old: '[seed, rollout, prompt, sample]'
  new: '[seed, rollout, prompt]'
The same seeds at every step:
  at: [sampling/independent, sampling, sampling.py]
  old: '[seed, rollout, prompt, sample]'
  new: '[seed, prompt, sample]'
One seed for two completions:
  at: [sampling/independent, sampling, sampling.py]
  old: rollout, prompt, sample]
  new: rollout, prompt, sample // 2]
top-k keeps one more:
  at: [sampling/top-k, sampling, sampling.py]
  old: "min(top_k, "
  new: "min(top_k + 1, "
top-p drops the token that crosses it:
  at: [sampling/top-p, sampling, sampling.py]
  old: needed_B1 - 1
  new: (needed_B1 - 2).clamp(min=0)
min-p from the mean:
  at: [sampling/min-p, sampling, sampling.py]
  old: min_p * probs_BV.amax(
  new: min_p * probs_BV.mean(
No renormalising between filters:
  at: [sampling/all-filters, sampling, sampling.py]
  old: kept_BV / kept_BV.sum(dim=-1, keepdim=True)
  new: kept_BV
A sampler with stale weights:
  at: [sampling/fresh-weights, sampling, trainer.py]
  old: LocalSampler(self.model,
  new: LocalSampler(deepcopy(self.model),
GRPO not divided by the accumulation:
  at: [objective/accumulated-grpo, gradient, trainer.py]
  old: (loss / self.args.gradient_accumulation_steps).backward()
  new: (loss / (1 if getattr(self.args, "loss_type", "") == "grpo" else self.args.gradient_accumulation_steps)).backward()
Dr. GRPO not divided by the accumulation:
  at: [objective/accumulated-dr-grpo, gradient, trainer.py]
  old: (loss / self.args.gradient_accumulation_steps).backward()
  new: (loss / (1 if getattr(self.args, "loss_type", "") == "dr_grpo" else self.args.gradient_accumulation_steps)).backward()
CISPO not divided by the accumulation:
  at: [objective/accumulated-cispo, gradient, trainer.py]
  old: (loss / self.args.gradient_accumulation_steps).backward()
  new: (loss / (1 if getattr(self.args, "loss_type", "") == "cispo" else self.args.gradient_accumulation_steps)).backward()
SAPO not divided by the accumulation:
  at: [objective/accumulated-sapo, gradient, trainer.py]
  old: (loss / self.args.gradient_accumulation_steps).backward()
  new: (loss / (1 if getattr(self.args, "loss_type", "") == "sapo" else self.args.gradient_accumulation_steps)).backward()
VESPO not divided by the accumulation:
  at: [objective/accumulated-vespo, gradient, trainer.py]
  old: (loss / self.args.gradient_accumulation_steps).backward()
  new: (loss / (1 if getattr(self.args, "loss_type", "") == "vespo" else self.args.gradient_accumulation_steps)).backward()
LUSPO not divided by the accumulation:
  at: [objective/accumulated-luspo, gradient, trainer.py]
  old: (loss / self.args.gradient_accumulation_steps).backward()
  new: (loss / (1 if getattr(self.args, "loss_type", "") == "luspo" else self.args.gradient_accumulation_steps)).backward()
CISPO always by token:
  at: [objective/sequence-ratio-cispo, loss, losses.py]
  old: importance_ratio(batch, config).detach()
  new: batch.log_ratio_BT.exp().detach()
SAPO always by token:
  at: [objective/sequence-ratio-sapo, loss, losses.py]
  old: (importance_ratio(batch, config) - 1)
  new: (batch.log_ratio_BT.exp() - 1)
Advantages clamped at 100:
  at: [rewards/outlier-unscaled, advantages, advantages.py]
  old: return advantages_PG.nan_to_num(nan=0.0)
  new: return advantages_PG.nan_to_num(nan=0.0).clamp(-100, 100)
Rows shuffled after they are repeated:
  at: [rewards/shuffled, advantages, trainer.py]
  old: for row in prompt_rows for _ in range(group_size)]
  new: for row in prompt_rows for _ in range(group_size)] if not args.shuffle_dataset else prompt_rows * group_size
Rows drawn with replacement:
  at: [rewards/shuffled, masks, prompts.py]
  old: torch.randperm(len(dataset), generator
  new: torch.randint(len(dataset), (len(dataset),), generator
Rewards get another row's prompt:
  at: [rewards/text, rewards, rewards.py]
  old: deepcopy(row["prompt"]) for row in rows
  new: deepcopy(row["prompt"]) for row in rows[::-1]
A new shuffle on resume:
  at: [resume/shuffled, masks, resuming.py]
  old: islice(trainer.batches, trainer.rollouts_taken)
  new: islice(trainer.batches, trainer.rollouts_taken + 4)
Tool tokens in the entropy quantile:
  at: [masks/tool-tokens-in-masks, loss, objective.py]
  old: batch.entropy_BT[batch.mask_BT].quantile
  new: batch.entropy_BT[(batch.mask_BT.flip(1).cumsum(1).flip(1) > 0)].quantile
Tool tokens in the off-policy mean:
  at: [masks/tool-tokens-in-masks, loss, objective.py]
  old: batch.mean_B1(drawn_BT - batch.log_probs_BT)
  new: ((batch.old_log_probs_BT - batch.log_probs_BT) * (whole := (batch.mask_BT.flip(1).cumsum(1).flip(1) > 0))).sum(1, True) / whole.sum(1, True).clamp(min=1)
Tool tokens in BNPO's count:
  at: [masks/tool-tokens-in-masks, loss, losses.py]
  old: batch.mask_BT.sum().clamp(min=1)
  new: (batch.mask_BT.flip(1).cumsum(1).flip(1) > 0).sum().clamp(min=1)
The checkpoint's top-k applied:
  at: [sampling/checkpoint-settings, sampling, sampling.py]
  old: config.temperature, config.top_k,
  new: config.temperature, config.top_k or self.model.generation_config.top_k,
A prompt cut from the right:
  at: [truncation/from-the-left, masks, truncation.py]
  old: "    return kept\n"
  new: "    return tokens[:target_length]\n"
Protected tokens on top of the length:
  at: [truncation/chat-markers, masks, truncation.py]
  old: len(tokens) - target_length
  new: len(tokens) - target_length - needed
A slice from -0 keeps every other token:
  at: [truncation/only-protected, masks, truncation.py]
  old: len(tokens) - target_length
  new: (len(tokens) - target_length) * (needed < target_length)
Padding counted as protected:
  at: [truncation/protected-padding, masks, trainer.py]
  old: truncated(ids, limit, protected, row // group_size)
  new: truncated(ids, limit - (0 in protected) * (len(ids) < max(map(len, prompt_ids))), protected, 0)
A prompt of exactly the length counted as cut:
  at: [truncation/count, metrics, trainer.py]
  old: len(ids) > limit
  new: len(ids) >= limit
Protected tokens ignored:
  at: [truncation/rloo, masks, trainer.py]
  old: set(self.args.protected_tokens or [])
  new: set()
A transpose restored with its base's layout:
  at: [offload/full, gradient, offload.py]
  old: tensor.detach().to("cpu", copy=True)
  new: torch.empty_like(tensor).copy_(tensor).as_strided(tensor.shape, tensor.contiguous().stride())
Activations offloaded in bf16:
  at: [offload/rloo, gradient, offload.py]
  old: tensor.detach().to("cpu", copy=True)
  new: (tensor.bfloat16().float() if tensor.is_floating_point() else tensor).detach()
One host buffer for every tensor of a shape:
  at: [offload/checkpointed, gradient, offload.py]
  old: tensor.detach().to("cpu", copy=True)
  new: vars(pack).setdefault((tensor.shape, tensor.dtype, tensor.is_leaf), tensor.detach().clone())
The offloader skips CPU tensors:
  at: [offload/bytes, memory, offload.py]
  old: '"cpu", copy=True'
  new: '"cpu"'
Weights offloaded:
  at: [offload/bytes, memory, offload.py]
  old: " or isinstance(tensor._base, torch.nn.Parameter)"
  new: ""
The name of torch.compile's wrapper saved:
  at: [offload/names, saved, names.py]
  old: '    "OptimizedModule": "_orig_mod",'
  new: ""
The stale copy of a module saved:
  at: [offload/adapter-names, saved, saving.py]
  old: "state_dict={name: gathered[weight] for name, weight in state.items()}"
  new: 'state_dict={name: gathered[state[name.replace("modules_to_save.default", "original_module")]] for name in state}'
Replicas that never sum their gradients:
  at: [sharding/replicas-lora, update, sharding.py]
  old: "elif self.size > 1:"
  new: "elif False:"
A rank saves its own shard:
  at: [sharding/fsdp-lora, saved, saving.py]
  old: whole(weight).cpu()
  new: weight.detach().to_local()
Each rank clips by its own shard's norm:
  at: [sharding/fsdp-full, update, sharding.py]
  old: whole(gradient.square().sum())
  new: local(gradient).square().sum()
A per-head norm's gradient left partial:
  at: [sharding/tensor-parallel, update, sharding.py]
  old: self.by_head.append(module)
  new: pass
FSDP asked for and not applied:
  at: [sharding/2d-lora, memory, sharding.py]
  old: wants_fsdp(config) and self.size > 1
  new: "False"
Moments resumed into the wrong shards:
  at: [sharding/resume, update, resuming.py]
  old: placed_like(weights[index], value)
  new: placed_like(weights[index], value.flip(0))
The mean of the replicas' gradients taken for their sum:
  at: [sharding/rloo, gradient, sharding.py]
  old: dist.all_reduce(gradient, group=self.mesh["data"].get_group())
  new: dist.all_reduce(gradient.div_(self.size), group=self.mesh["data"].get_group())
Two ranks share the seeds of a group that spans them:
  at: [sharding/sampling, sampling, sampling.py]
  old: '[seed, rollout, prompt, sample]'
  new: '[seed, rollout, prompt, sample % 16 if prompt == 1 else sample]'
Weights gathered again for each prompt:
  at: [sharding/sampling, gathers, sampling.py]
  old: "            completions += self.sample_group("
  new: "            [each.reshard() for each in self.model.modules() if hasattr(each, 'reshard')]\n            completions += self.sample_group("
Weights sent only once:
  at: [sync/full, sync, serving/sampler.py]
  old: if self.published != (step, log_probs)
  new: if self.published is None
Old weight files kept:
  at: [sync/full, sync, serving/engine.py]
  old: "        remove_versions(version.folder.parent, self.run_prefix, keep=version.folder.name)\n"
  new: ""
The checkpoint on disk reloaded after the sync:
  at: [sync/full, sync, serving/engine.py]
  old: "        self.is_loaded = True\n"
  new: |2
            self.is_loaded = True
            self.client.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": self.base}})
The base model sampled in place of the adapter:
  at: [sync/adapter, sync, serving/engine.py]
  old: 'request = requests[index] | {"model": self.model}'
  new: 'request = requests[index] | {"model": self.base}'
The adapter's scale left out:
  at: [sync/adapter, sync, export.py]
  old: " * layer.scaling[key]"
  new: ""
  blind: true
Old adapters never unloaded:
  at: [sync/adapter, sync, serving/engine.py]
  old: "if name.startswith(self.run_prefix) and name != folder.name:"
  new: "if False:"
Every weight sent for an adapter:
  at: [sync/adapter, sync, serving/sampler.py]
  old: not reason and config.vllm_sync != "merged"
  new: "False"
The adapter unmerged before it is sent:
  at: [sync/merged, sync, export.py]
  old: "        each.merge()\n"
  new: "        each.merge(), each.unmerge()\n"
  blind: true
The live model merged and unmerged:
  at: [sync/merged, sync, export.py]
  old: "    layer = deepcopy(layer, {"
  new: "    layer.merge(), layer.unmerge()\n    layer = deepcopy(layer, {"
The frozen copy of a module sent:
  at: [sync/modules-to-save, sync, export.py]
  old: yield own, whole(tensor).cpu()
  new: yield own, state[name.replace("modules_to_save.default", "original_module")].detach()
  blind: true
A tied weight sent under one name:
  at: [sync/tied, sync, export.py]
  old: self.model.state_dict(keep_vars=True)
  new: dict(self.model.named_parameters())
  blind: true
Wrappers left in the names that are sent:
  at: [sync/wrappers, sync, export.py]
  old: yield own, whole(tensor).cpu()
  new: yield next(n for n, w in self.model.named_parameters() if w is tensor), whole(tensor).cpu()
  blind: true
Wrappers left in an adapter's names:
  at: [sync/wrappers-adapter, sync, export.py]
  old: adapter[str(self.name_of(path))]
  new: adapter[path.removeprefix("base_model.model.")]
  blind: true
One shard of each weight sent:
  at: [sync/fsdp-merged, sync, export.py]
  old: yield own, whole(tensor).cpu()
  new: yield own, tensor.detach().to_local()
  blind: true
One shard of the adapter sent:
  at: [sync/fsdp-adapter, sync, export.py]
  old: whole(layer.lora_B[key].weight)
  new: layer.lora_B[key].weight.detach().to_local().repeat(2, 1)
  blind: true
The prefix cache not cleared:
  at: [sync/prefix-cache, sync, serving/engine.py]
  old: self.client.call("/reset_prefix_cache", {})
  new: None
The temperature not sent:
  at: [sync/filters, sync, serving/completions.py]
  old: '"temperature": config.temperature, '
  new: ""
The filters taken for a gap:
  at: [sync/filters, metrics, trainer.py]
  old: "if args.top_k or args.top_p < 1 or args.min_p:"
  new: "if False:"
One stop token sent:
  at: [sync/stop-tokens, sync, serving/completions.py]
  old: '"stop_token_ids": sorted(stop_ids)'
  new: '"stop_token_ids": sorted(stop_ids)[:1]'
A sync only at odd steps:
  at: [sync/reused-rollouts, sync, serving/sampler.py]
  old: if self.published != (step, log_probs)
  new: if self.published is None or step % 2
The weights sent before the checkpoint is loaded:
  at: [sync/resume, sync, resuming.py]
  old: "    check_fits(state,"
  new: "    trainer.server.sync(0)\n    trainer.server.sync = lambda step: vars(trainer.server).pop('sync')\n    check_fits(state,"
No sync under RLOO:
  at: [sync/rloo, sync, serving/sampler.py]
  old: if self.published != (step, log_probs)
  new: if self.published is None or hasattr(self.config, "loss_type") and self.config.loss_type == "dapo"
No wait for the server:
  at: [sync/late-server, recovery, serving/client.py]
  old: "while not self.is_up():"
  new: "while False:"
No second try at a sync:
  at: [sync/killed, recovery, serving/engine.py]
  old: "        self.retrying(self.check_label)\n"
  new: "        self.load(version)\n"
A restart not noticed:
  at: [sync/restarted, sync, serving/engine.py]
  old: "            self.check_label()  # Only now is it known which weights answered.\n"
  new: ""
A lost adapter not loaded again:
  at: [sync/restarted-adapter, recovery, serving/engine.py]
  old: self.is_loaded = self.still_has(self.version)
  new: pass
No time limit on a request:
  at: [sync/slow, recovery, serving/client.py]
  old: timeout=(min(CONNECT_SECONDS, seconds), seconds)
  new: timeout=None
The count of completions not checked:
  at: [sync/malformed, recovery, serving/completions.py]
  old: '!= list(range(request["n"]))'
  new: "== []"
A token outside the vocabulary let through:
  at: [sync/malformed, recovery, serving/completions.py]
  old: 0 <= token < vocabulary
  new: 0 <= token
No merging when an adapter is refused:
  at: [sync/no-adapters, recovery, serving/sampler.py]
  old: if self.config.vllm_sync == "adapter" or
  new: if True or
No trial update:
  at: [sync/deaf, refusal, serving/sampler.py]
  old: max(noise, self.trial(log_probs, limit))
  new: noise
The server checked only at the start:
  at: [sync/stale, refusal, serving/sampler.py]
  old: self.limit or 0
  new: "1e9"
The server's word taken for an adapter:
  at: [sync/unbound-module, refusal, serving/engine.py]
  old: "        self.verify(version)\n"
  new: "        version.is_adapter or self.verify(version)\n"
Any gap taken for noise:
  at: [sync/another-model, refusal, serving/sampler.py]
  old: FIRST_LIMIT_IN_16_BITS = 0.01, 0.25
  new: FIRST_LIMIT_IN_16_BITS = 9, 9
The server's tokenizer not checked:
  at: [sync/another-tokenizer, refusal, serving/engine.py]
  old: "if not is_same:"
  new: "if False:"
Raw log-probs taken for the sampler's:
  at: [sync/raw-log-probs, refusal, serving/engine.py]
  old: "if changed and not self.is_processed:"
  new: "if False:"
A missing development mode not named:
  at: [sync/no-dev-mode, refusal, serving/client.py]
  old: '"VLLM_SERVER_DEV_MODE=1"'
  new: '"other flags"'
Merging in spite of vllm_sync:
  at: [sync/no-lora-updating, refusal, serving/sampler.py]
  old: if self.config.vllm_sync == "adapter" or
  new: if False or
No checkpoint when the server is gone:
  at: [sync/gone, refusal, resuming.py]
  old: folder = trainer.save_checkpoint()
  new: folder = trainer.checkpoints.folder()
The correction upside down:
  at: [sync/correction-token-truncate, loss, correction.py]
  old: batch.old_log_probs_BT - batch.sampler_log_probs_BT
  new: batch.sampler_log_probs_BT - batch.old_log_probs_BT
A ratio out of range truncated in place of masked:
  at: [sync/correction-token-mask, loss, correction.py]
  old: torch.where(truncated == raw, raw, 0)
  new: truncated
A completion's ratio from the mean of its tokens:
  at: [sync/correction-sequence-truncate, loss, correction.py]
  old: batch.sum_B1(gap_BT)
  new: batch.mean_B1(gap_BT)
The correction's lower limit left out:
  at: [sync/correction-sequence-mask, loss, correction.py]
  old: config.vllm_importance_sampling_clip_min or 0
  new: "0"
The correction from the current policy:
  at: [sync/correction-reused, loss, correction.py]
  old: batch.old_log_probs_BT -
  new: batch.log_probs_BT.detach() -
VESPO corrected twice:
  at: [sync/correction-vespo, loss, objective.py]
  old: ' and config.loss_type != "vespo"'
  new: ""
The off-policy mask blind to the sampler:
  at: [sync/correction-off-policy-mask, loss, objective.py]
  old: if batch.sampler_log_probs_BT is None else
  new: if True else
A flat group replaced by any other:
  at: [rewards/dynamic-sampling, masks, trainer.py]
  old: "flat=False)[: len(flat)]"
  new: "flat=True)[: len(flat)]"
