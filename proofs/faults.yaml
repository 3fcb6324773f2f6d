# Faults to plant in a copy of the reference and its runtime: `old` occurs once in `file`, and becomes `new`.
# Each must be caught by its scenario at its stage. The stage `run` means that the fork raises.
# With `blind`, the fork also leaves out its own check of the vLLM server's log-probs.

A gradient half a percent too large:
  at: [objective/one-step, gradient, reference/trainer.py]
  old: (loss / args.gradient_accumulation_steps).backward()
  new: (1.005 * loss / args.gradient_accumulation_steps).backward()
No optimizer step:
  at: [objective/one-step, update, reference/trainer.py]
  old: "        self.optimizer.step()\n"
  new: ""
Weights turned to NaN:
  at: [objective/one-step, update, reference/trainer.py]
  old: "        self.optimizer.step()\n"
  new: "        for w in self.weights.values(): w.data /= 0\n"
Logits not shifted:
  at: [objective/one-step, log-probs, reference/logprobs.py]
  old: targets_BT - 1 - length
  new: targets_BT - length
The stop token not trained on:
  at: [objective/one-step, masks, reference/sampling.py]
  old: 'tokens[: index + 1]'
  new: 'tokens[: max(index, 1)]'
Tokens after the stop kept:
  at: [objective/one-step, masks, reference/sampling.py]
  old: 'return tokens[: index + 1]'
  new: continue
A plain prompt without BOS:
  at: [masks/bos, masks, reference/prompts.py]
  old: add_special_tokens=not has_bos
  new: add_special_tokens=False
Padding in the token count:
  at: [objective/dapo, loss, reference/trainer.py]
  old: int(loop.rollout.mask_BT.sum())
  new: loop.rollout.mask_BT.numel()
One completion too few in the mean:
  at: [objective/grpo, gradient, reference/losses.py]
  old: return len(batch.mask_BT) if
  new: return len(batch.mask_BT) - 1 if
Dr. GRPO without its constant:
  at: [objective/dr-grpo, loss, reference/losses.py]
  old: " / config.max_completion_length"
  new: ""
Dr. GRPO over the padded width:
  at: [objective/dr-grpo-short, loss, reference/losses.py]
  old: config.max_completion_length
  new: batch.mask_BT.shape[1]
BNPO over the rollout's tokens:
  at: [objective/bnpo, loss, reference/losses.py]
  old: '"bnpo", by_micro_batch_token'
  new: '"bnpo", by_rollout_token'
CISPO's weight has a gradient:
  at: [objective/cispo, gradient, reference/losses.py]
  old: importance_ratio(batch, config).detach()
  new: importance_ratio(batch, config)
CISPO capped at epsilon:
  at: [objective/cispo-default-cap, loss, reference/config.py]
  old: self.epsilon_high = 5.0
  new: self.epsilon_high = self.epsilon
SAPO with one temperature:
  at: [objective/sapo, loss, reference/losses.py]
  old: config.sapo_temperature_neg
  new: config.sapo_temperature_pos
VESPO from the mean log-ratio:
  at: [objective/vespo, loss, reference/losses.py]
  old: batch.sum_B1(log_w_BT)
  new: batch.mean_B1(log_w_BT)
VESPO's whole ratio has no floor:
  at: [objective/vespo-far-apart, loss, reference/losses.py]
  old: (log_w_BT).clamp(math.log(1e-8), 20)
  new: (log_w_BT).clamp(max=20)
The unscored in the second normalisation:
  at: [rewards/normalize-then-sum-unscored, advantages, reference/advantages.py]
  old: total_reward(each_PGF, groups.weights_F)
  new: total_reward(each_PGF, groups.weights_F).nan_to_num()
Tokens with no advantage logged as clipped:
  at: [metrics/flat-groups-clip, metrics, reference/metrics.py]
  old: (batch.advantages_B1 < 0)
  new: (batch.advantages_B1 <= 0)
The off-policy mask from a summed log-ratio:
  at: [objective/off-policy-mask, loss, reference/objective.py]
  old: batch.mean_B1(sampled_BT
  new: batch.sum_B1(sampled_BT
LUSPO over the tokens:
  at: [objective/luspo, loss, reference/losses.py]
  old: '"luspo", by_completion_sum'
  new: '"luspo", by_micro_batch_token'
Old log-probs taken afresh:
  at: [objective/clip, loss, reference/losses.py]
  old: self.log_probs_BT - self.old_log_probs_BT
  new: self.log_probs_BT - self.log_probs_BT.detach()
Clipping in place of the minimum:
  at: [objective/clip, loss, reference/losses.py]
  old: "torch.minimum(capped * batch.advantages_B1, "
  new: (
epsilon_high ignored:
  at: [objective/clip-higher, loss, reference/losses.py]
  old: ratio.clamp(*clip_range(config))
  new: ratio.clamp(1 - config.epsilon, 1 + config.epsilon)
The log-ratio clamped at 2:
  at: [objective/far-apart, loss, reference/losses.py]
  old: self.old_log_probs_BT, 0)
  new: self.old_log_probs_BT, 0).clamp(-2, 2)
delta ignored:
  at: [objective/delta, loss, reference/losses.py]
  old: config, config.delta)
  new: config)
A sequence ratio over the padded width:
  at: [objective/sequence-ratio, gradient, reference/losses.py]
  old: batch.mean_B1(batch.log_ratio_BT)).exp()
  new: batch.log_ratio_BT.mean(1, keepdim=True)).exp()
A sequence's loss counted once under a token mean:
  at: [objective/sequence-ratio-dapo, loss, reference/losses.py]
  old: batch.sum_B1(losses_BT).sum() / batch.mean_tokens
  new: (batch.sum_B1 if config.importance_sampling_level == "token" else batch.mean_B1)(losses_BT).sum() / batch.mean_tokens
KL corrected by the sequence's ratio:
  at: [objective/sequence-ratio-kl, gradient, reference/objective.py]
  old: batch.log_ratio_BT.exp()
  new: (batch.log_ratio_BT if config.importance_sampling_level == "token" else batch.mean_B1(batch.log_ratio_BT)).exp()
The reference policy aliases the weights:
  at: [objective/kl, loss, reference/trainer.py]
  old: weight.detach().clone()
  new: weight.detach()
KL's correction has no gradient:
  at: [objective/kl, gradient, reference/objective.py]
  old: batch.log_ratio_BT.exp()
  new: batch.log_ratio_BT.exp().detach()
KL the wrong way round:
  at: [objective/kl, loss, reference/objective.py]
  old: batch.ref_log_probs_BT - batch.log_probs_BT
  new: batch.log_probs_BT - batch.ref_log_probs_BT
KL always corrected:
  at: [objective/kl-uncorrected, gradient, reference/objective.py]
  old: 'if config.use_bias_correction_kl:'
  new: 'if True:'
KL corrected when off-policy:
  at: [objective/kl-reused, loss, reference/objective.py]
  old: 'if config.use_bias_correction_kl:'
  new: 'if config.use_bias_correction_kl or batch.log_ratio_BT.any():'
KL clamped at 10:
  at: [objective/kl-far-apart, loss, reference/objective.py]
  old: config.kl_clamp)
  new: 10)
Good completions masked as off-policy:
  at: [objective/off-policy-mask, loss, reference/objective.py]
  old: "(batch.advantages_B1 >= 0) | "
  new: ""
The off-policy mask on KL too:
  at: [objective/off-policy-mask-kl, loss, reference/objective.py]
  old: "kl_term(batch, config)\n"
  new: "kl_term(batch, config) * near_policy(batch, config.off_policy_mask_threshold or 1e9)\n"
Padding in the entropy quantile:
  at: [objective/entropy-quantile, loss, reference/objective.py]
  old: batch.entropy_BT[batch.mask_BT].quantile
  new: (batch.entropy_BT * batch.mask_BT).quantile
The entropy mask on KL too:
  at: [objective/entropy-quantile-kl, loss, reference/objective.py]
  old: config.beta * kl_term
  new: chosen_BT * config.beta * kl_term
The entropy bonus has no gradient:
  at: [objective/entropy-bonus, gradient, reference/objective.py]
  old: batch.entropy_BT[chosen_BT].sum()
  new: batch.entropy_BT[chosen_BT].sum().detach()
The bonus over all tokens' count:
  at: [objective/entropy-bonus-quantile, loss, reference/objective.py]
  old: chosen_BT.sum().clamp
  new: batch.mask_BT.sum().clamp
The bonus of one token halved:
  at: [masks/one-token-alone, loss, reference/objective.py]
  old: chosen_BT.sum().clamp(min=1)
  new: chosen_BT.sum().clamp(min=2)
The loss of one token halved:
  at: [masks/one-token-alone, gradient, reference/losses.py]
  old: batch.sum_B1(losses_BT).sum() / batch.mask_BT.sum().clamp(min=1)
  new: batch.sum_B1(losses_BT).sum() / batch.mask_BT.sum().clamp(min=2)
An update scaled by accumulation over generation steps:
  at: [objective/rollout-over-two-steps, loss, reference/trainer.py]
  old: max(int(loop.rollout.mask_BT.sum()), 1) / args.micro_batches_per_rollout
  new: max(int(loop.rollout.mask_BT.sum()), 1) / args.gradient_accumulation_steps
Two rollouts summed:
  at: [objective/two-rollouts-in-a-step, gradient, reference/trainer.py]
  old: (loss / args.gradient_accumulation_steps).backward()
  new: (loss / args.micro_batches_per_rollout).backward()
Old log-probs kept only if a rollout outlasts a step:
  at: [objective/rollouts-across-steps, loss, reference/trainer.py]
  old: old_log_probs_BT=batch.old_log_probs_BT,
  new: old_log_probs_BT=batch.old_log_probs_BT if args.micro_batches_per_rollout * args.num_iterations > args.gradient_accumulation_steps else log_probs_BT.detach(),
Each micro-batch reused at once:
  at: [objective/reused-in-turn, masks, reference/trainer.py]
  old: loop.unused = self.micro_batch_rows()
  new: loop.unused = sorted(self.micro_batch_rows())
The reference policy is the adapter off:
  at: [objective/lora-kl, loss, reference/trainer.py]
  old: weight.detach().clone()
  new: weight.detach() * ("lora" not in name)
The reference mixed by 1 - alpha:
  at: [objective/sync-reference, loss, reference/trainer.py]
  old: args.ref_model_mixup_alpha
  new: 1 - args.ref_model_mixup_alpha
The reference synced a step early:
  at: [objective/sync-reference, loss, reference/trainer.py]
  old: args.ref_model_sync_steps == 0
  new: args.ref_model_sync_steps == 1
The bonus applied above the target:
  at: [objective/adaptive-entropy, loss, reference/objective.py]
  old: config.entropy_coef_min), 0.0
  new: config.entropy_coef_min), coef
The off-policy mask on the bonus too:
  at: [objective/everything, loss, reference/objective.py]
  old: "        losses_BT = losses_BT * near_policy("
  new: "        chosen_BT = chosen_BT & near_policy(batch, config.off_policy_mask_threshold)\n        losses_BT = losses_BT * near_policy("
A small gradient scaled up to the limit:
  at: [objective/small-gradient, update, reference/trainer.py]
  old: "        self.optimizer.step()\n"
  new: "        for w in self.weights.values(): w.grad *= max((self.args.max_grad_norm or 0) / (grad_norm or 1), 1)\n        self.optimizer.step()\n"
No gradient clipping:
  at: [objective/gradient-clipping, update, reference/trainer.py]
  old: self.args.max_grad_norm or math.inf
  new: math.inf
The schedule stepped first:
  at: [objective/schedule, update, reference/trainer.py]
  old: "        self.optimizer.step()\n"
  new: "        self.schedule.step()\n        self.optimizer.step()\n"
Norms and biases decay:
  at: [objective/adamw, update, reference/model.py]
  old: '"weight_decay": 0.0'
  new: '"weight_decay": config.weight_decay'
Adam for AdamW:
  at: [objective/adamw, update, reference/model.py]
  old: torch.optim.AdamW
  new: torch.optim.Adam
A gradient a quarter too large in bf16:
  at: [objective/bf16, gradient, reference/trainer.py]
  old: (loss / args.gradient_accumulation_steps).backward()
  new: ((1 + args.bf16 / 4) * loss / args.gradient_accumulation_steps).backward()
Weights kept in bf16:
  at: [objective/bf16-small-step, update, reference/trainer.py]
  old: "        self.optimizer.step()\n"
  new: "        self.optimizer.step()\n        for w in self.weights.values(): w.data = w.data.bfloat16().float() if self.args.bf16 else w.data\n"
A gradient 2% too small in bf16:
  at: [objective/bf16-scale, update, reference/trainer.py]
  old: (loss / args.gradient_accumulation_steps).backward()
  new: ((1 - args.bf16 / 50) * loss / args.gradient_accumulation_steps).backward()
An adapter's gradient 2% too large in bf16:
  at: [objective/bf16-scale-lora, update, reference/trainer.py]
  old: (loss / args.gradient_accumulation_steps).backward()
  new: ((1 + args.bf16 * hasattr(self.model, "peft_config") / 50) * loss / args.gradient_accumulation_steps).backward()
The log-softmax in bf16:
  at: [objective/bf16-log-probs, gradient, reference/trainer.py]
  old: token_log_probs(logits_BTV, tokens_BT, self.args.temperature)
  new: (each.float() for each in token_log_probs(logits_BTV.bfloat16() if self.args.bf16 else logits_BTV, tokens_BT, self.args.temperature))
Old and reference log-probs stored in bf16:
  at: [objective/bf16-log-probs, gradient, reference/trainer.py]
  old: "        sampler_BT = self.sampler_log_probs(trajectories, old_BT)\n"
  new: "        sampler_BT = self.sampler_log_probs(trajectories, old_BT)\n        old_BT, ref_BT = (each.bfloat16().float() if self.args.bf16 else each for each in (old_BT, ref_BT))\n"
RLOO's baseline over the whole group:
  at: [objective/rloo, advantages, reference/advantages.py]
  old: rewards_PG) / others_P1
  new: rewards_PG) / (others_P1 + 1)
RLOO clipped by token:
  at: [objective/rloo-clip, loss, reference/objective.py]
  old: clip(batch.sum_B1(batch.log_ratio_BT).exp(), batch, config).mean()
  new: (batch.sum_B1(clip(batch.log_ratio_BT.exp(), batch, config) + batch.advantages_B1) - batch.advantages_B1).mean()
RLOO's penalty as a mean:
  at: [objective/rloo-kl, advantages, reference/advantages.py]
  old: config.beta * groups.kl_PG
  new: config.beta * groups.kl_PG / groups.lengths_PG.clamp(min=1)
Variance over n:
  at: [rewards/scale-group, advantages, reference/advantages.py]
  old: (count - correction).clamp
  new: count.clamp
The batch's spread taken after centring:
  at: [rewards/scale-batch, advantages, reference/advantages.py]
  old: divisor(rewards_PG.flatten(), config)
  new: divisor(advantages_PG.flatten(), config)
'''none'' still scales':
  at: [rewards/scale-none, advantages, reference/advantages.py]
  old: scale_rewards == "group"
  new: scale_rewards != "batch"
Weights ignored:
  at: [rewards/weights, rewards, reference/advantages.py]
  old: (rewards_xF * weights_F)
  new: rewards_xF
Weights made to sum to 1:
  at: [rewards/weights, advantages, reference/advantages.py]
  old: total_reward(self.rewards_PGF, self.weights_F)
  new: total_reward(self.rewards_PGF, self.weights_F / self.weights_F.sum())
None counted as zero:
  at: [rewards/unscored, rewards, reference/advantages.py]
  old: unscored, torch.nan
  new: unscored, 0
The unscored in the batch's spread:
  at: [rewards/mostly-unscored, advantages, reference/advantages.py]
  old: divisor(rewards_PG.flatten(), config)
  new: divisor(rewards_PG.flatten().nan_to_num(), config)
One None unscores a completion:
  at: [rewards/partly-scored, rewards, reference/advantages.py]
  old: isnan().all(dim=-1)
  new: isnan().any(dim=-1)
No second normalisation:
  at: [rewards/normalize-then-sum, advantages, reference/advantages.py]
  old: standardized(total_reward(each_PGF, groups.weights_F), config)
  new: total_reward(each_PGF, groups.weights_F)
Equal rewards get an advantage:
  at: [rewards/flat-group, advantages, reference/advantages.py]
  old: "flatten(), config)\n    return advantages_PG"
  new: "flatten(), config)\n    return advantages_PG.where(std(rewards_PG) > 1e-9, 1)"
Another epsilon:
  at: [rewards/tiny-spread, advantages, reference/advantages.py]
  old: + config.std_epsilon
  new: + 1e-6
One-pass variance in fp32:
  at: [rewards/large-offset, advantages, reference/advantages.py]
  old: centred(values, dim).square().nansum(dim=dim, keepdim=True) /
  new: (values.float().square().nansum(dim, keepdim=True) - values.float().nansum(dim, keepdim=True).square() / count).clamp(min=0) /
Advantages clipped at 2:
  at: [rewards/outlier, advantages, reference/advantages.py]
  old: "flatten(), config)\n    return advantages_PG"
  new: "flatten(), config)\n    return advantages_PG.clamp(-2, 2)"
Special tokens in the rewarded text:
  at: [rewards/text, rewards, reference/trainer.py]
  old: skip_special_tokens=True
  new: skip_special_tokens=False
No KL where the advantage is zero:
  at: [rewards/flat-group-kl, loss, reference/objective.py]
  old: config.beta * kl_term
  new: (batch.advantages_B1 != 0) * config.beta * kl_term
Groups found by their prompt's text:
  at: [rewards/repeated-prompt, advantages, reference/trainer.py]
  old: "        advantages_B = self.advantages("
  new: "        if all(ids == prompt_ids[0] for ids in prompt_ids): rewards_PGF = rewards_PGF.flatten(0, 1)[None]\n        advantages_B = self.advantages("
A baseline for each micro-batch:
  at: [rewards/large-group, advantages, reference/trainer.py]
  old: "        advantages_B = self.advantages("
  new: "        rewards_PGF = rewards_PGF.flatten(0, 1).unflatten(0, (-1, min(args.num_generations, args.micro_batch_size)))\n        advantages_B = self.advantages("
A stream read again from its start for each rollout:
  at: [rewards/streamed, masks, grpo_runtime/data.py]
  old: "                batch = []\n"
  new: "                batch = []\n                break\n"
The unscored in RLOO's count:
  at: [rewards/rloo-unscored, advantages, reference/advantages.py]
  old: (~rewards_PG.isnan()).sum(dim=1, keepdim=True) - 1
  new: rewards_PG.shape[1] - 1
RLOO's rewards clipped after the penalty:
  at: [rewards/rloo-normalised, advantages, reference/advantages.py]
  old: "    others_P1 ="
  new: "    rewards_PG = rewards_PG.clamp(*config.reward_clip_range or (-1e9, 1e9))\n    others_P1 ="
Scoring without the temperature:
  at: [logprobs/temperature, log-probs, reference/logprobs.py]
  old: (logits_BTV / temperature)
  new: logits_BTV
The reference policy without the temperature:
  at: [logprobs/temperature-old-and-reference, loss, reference/trainer.py]
  old: "        found = ["
  new: "        from unittest.mock import patch\n        with patch.object(self.args, 'temperature', 1 if weights else self.args.temperature): found = ["
The old policy without the temperature:
  at: [logprobs/temperature-old-and-reference, loss, reference/trainer.py]
  old: "        found = ["
  new: "        from unittest.mock import patch\n        with patch.object(self.args, 'temperature', self.args.temperature if weights else 1): found = ["
top-k in the scoring:
  at: [logprobs/unfiltered, log-probs, reference/trainer.py]
  old: tokens_BT = completion_logits(self.model, prompt_ids, completion_ids, self.args.bf16, weights)
  new: tokens_BT = completion_logits(self.model, prompt_ids, completion_ids, self.args.bf16, weights); logits_BTV = logits_BTV - 9 * (logits_BTV < logits_BTV.topk(self.args.top_k or logits_BTV.shape[-1]).values[..., -1:])
Positions from 1:
  at: [logprobs/gpt2, log-probs, reference/logprobs.py]
  old: '"use_cache": False'
  new: '"use_cache": False, "position_ids": torch.arange(length)[None] + 1'
Positions kept in bf16:
  at: [logprobs/long-completions, log-probs, reference/logprobs.py]
  old: '"use_cache": False'
  new: '"use_cache": False, "attention_mask": torch.ones_like(ids_BL), "position_ids": torch.arange(length)[None].bfloat16().long()'
Token ids kept in 16 bits:
  at: [logprobs/large-vocabulary, log-probs, reference/logprobs.py]
  old: tokens_BT[..., None]
  new: tokens_BT[..., None] % 65536
Only the last 1,024 tokens attended to:
  at: [logprobs/long-and-large, log-probs, reference/logprobs.py]
  old: '"use_cache": False'
  new: '"use_cache": False, "attention_mask": (torch.arange(length) >= length - 1024).expand_as(ids_BL)'
Dropout left on:
  at: [logprobs/dropout, log-probs, reference/model.py]
  old: model.eval()
  new: model.train()
Dropout left on in the embeddings:
  at: [logprobs/dropout-disabled, log-probs, reference/model.py]
  old: return model.eval()
  new: return [each.train(name.endswith(".drop")) for name, each in model.named_modules()][0]
Only dropout layers turned off:
  at: [logprobs/attention-dropout-disabled, log-probs, reference/model.py]
  old: return model.eval()
  new: return [each.train(not isinstance(each, torch.nn.Dropout)) for each in model.modules()][0]
Only the tokenizer's EOS stops:
  at: [masks/every-stop-token, masks, reference/prompts.py]
  old: '*(declared if isinstance(declared, list) else [declared])'
  new: ""
BOS twice in a chat:
  at: [masks/chat, masks, reference/prompts.py]
  old: ids = tokenizer.apply_chat_template(
  new: ids = tokenizer("")["input_ids"] + tokenizer.apply_chat_template(
The end of a turn does not stop:
  at: [masks/end-of-turn, masks, reference/prompts.py]
  old: "    if chat:"
  new: "    if False:"
Truncation judged by length:
  at: [masks/truncated, masks, reference/trainer.py]
  old: tokens[-1] in self.stop_ids
  new: len(tokens) < args.max_completion_length
Tokens counted before the truncation mask:
  at: [masks/truncated, loss, reference/trainer.py]
  old: int(loop.rollout.mask_BT.sum())
  new: sum(map(len, loop.rollout.completion_ids))
KL on masked completions:
  at: [masks/truncated-kl, loss, reference/objective.py]
  old: "    loss = average(losses_BT, batch, config)"
  new: "    loss = average(losses_BT, batch, config) + config.beta * (batch.ref_log_probs_BT - batch.log_probs_BT)[~batch.mask_BT.any(1)].square().sum() / 50"
0/0 when everything is masked:
  at: [masks/all-truncated, loss, reference/trainer.py]
  old: max(int(loop.rollout.mask_BT.sum()), 1)
  new: loop.rollout.mask_BT.sum()
Empty completions left out of the mean:
  at: [masks/truncated-per-completion, loss, reference/losses.py]
  old: if config.empty_in_mean
  new: if False
A quantile of no tokens:
  at: [masks/all-truncated-micro-batch, run, reference/objective.py]
  old: " or not batch.mask_BT.any()"
  new: ""
A sampled pad token masked:
  at: [masks/sampled-pad, masks, reference/trainer.py]
  old: "        if args.mask_truncated_completions:\n"
  new: "        mask_BT &= pad_sequence([torch.tensor(t) for t in completion_ids], True) != 0\n        if args.mask_truncated_completions:\n"
Attention masked by the pad id:
  at: [masks/eos-in-prompt, log-probs, reference/logprobs.py]
  old: '"use_cache": False'
  new: '"use_cache": False, "attention_mask": ids_BL != model.config.pad_token_id'
A completion needs two tokens to count:
  at: [masks/one-token, masks, reference/trainer.py]
  old: "        if args.mask_truncated_completions:\n"
  new: "        mask_BT &= mask_BT.shape[1] > 1\n        if args.mask_truncated_completions:\n"
Padding masked after the ratio's exp():
  at: [masks/overflow-in-padding, run, reference/losses.py]
  old: torch.where(self.mask_BT, self.log_probs_BT - self.old_log_probs_BT, 0)
  new: self.log_probs_BT - self.old_log_probs_BT
Padding masked after KL's exp():
  at: [masks/overflow-in-padding, run, reference/objective.py]
  old: torch.where(batch.mask_BT, batch.ref_log_probs_BT - batch.log_probs_BT, 0)
  new: batch.ref_log_probs_BT - batch.log_probs_BT
env_mask ignored:
  at: [masks/tool-tokens, masks, reference/rollout.py]
  old: "result.get(\"env_mask\") or "
  new: ""
Tool tokens in a completion's length:
  at: [masks/tool-tokens-in-ratio, loss, reference/losses.py]
  old: self.mask_BT.sum(dim=1, keepdim=True).clamp(min=1)
  new: (self.mask_BT.flip(1).cumsum(1) > 0).sum(dim=1, keepdim=True).clamp(min=1)
Tool tokens masked after the ratio's exp():
  at: [masks/overflow-in-tool-tokens, run, reference/losses.py]
  old: torch.where(self.mask_BT, self.log_probs_BT
  new: torch.where(self.mask_BT.flip(1).cumsum(1).flip(1) > 0, self.log_probs_BT
Tool tokens masked after KL's exp():
  at: [masks/overflow-in-tool-tokens, run, reference/objective.py]
  old: torch.where(batch.mask_BT, batch.ref
  new: torch.where(batch.mask_BT.flip(1).cumsum(1).flip(1) > 0, batch.ref
RLOO's penalty on masked completions:
  at: [masks/rloo-truncated, metrics, reference/trainer.py]
  old: torch.where(mask_BT, (old
  new: torch.where(pad_sequence([torch.tensor(m).bool() for m in (t.mask for t in trajectories)], True), (old
A normaliser that follows max_completion_length:
  at: [invariance/padding, loss, reference/losses.py]
  old: / batch.mean_tokens
  new: / batch.mean_tokens * config.max_completion_length / 8
The loss masked by the pad id:
  at: [invariance/pad-is-eos, masks, reference/trainer.py]
  old: "        if args.mask_truncated_completions:\n"
  new: "        mask_BT &= pad_sequence([torch.tensor(t) for t in completion_ids], True) != self.processing_class.pad_token_id\n        if args.mask_truncated_completions:\n"
Groups read across, and not along:
  at: [invariance/row-order, advantages, reference/trainer.py]
  old: kl_PG)).flatten()
  new: kl_PG)).T.flatten()
A mean of micro-batch means:
  at: [invariance/micro-batches-dapo, loss, reference/losses.py]
  old: '"dapo", by_rollout_token'
  new: '"dapo", by_micro_batch_token'
A mean over whole groups only:
  at: [invariance/micro-batches-grpo, gradient, reference/losses.py]
  old: return len(batch.mask_BT) if
  new: return max(len(batch.mask_BT), config.num_generations) if
Divided twice by the accumulation:
  at: [invariance/micro-batches-dr-grpo, gradient, reference/trainer.py]
  old: (loss / args.gradient_accumulation_steps).backward()
  new: (loss / args.gradient_accumulation_steps**2).backward()
The clipped share inverted:
  at: [metrics/logged-values, metrics, reference/metrics.py]
  old: 1 - fmean(finished)
  new: fmean(finished)
The unscored in a logged mean:
  at: [metrics/unscored, metrics, reference/metrics.py]
  old: rewards_B.nanmean()
  new: rewards_B.nan_to_num().mean()
Flatness judged over the rollout:
  at: [metrics/flat-groups, metrics, reference/metrics.py]
  old: is_flat(totals_PG)
  new: is_flat(totals_PG.flatten())
The norm logged after clipping:
  at: [metrics/micro-batches, metrics, reference/trainer.py]
  old: '"grad_norm": grad_norm'
  new: '"grad_norm": min(grad_norm, args.max_grad_norm or math.inf)'
Clipped completions weighted by length:
  at: [metrics/sequence-ratio, metrics, reference/metrics.py]
  old: _mean", clipped)
  new: _mean", clipped.expand_as(batch.mask_BT))
The applied coefficient logged:
  at: [metrics/entropy-bonus, metrics, reference/trainer.py]
  old: "\"entropy_coef\": loop.entropy_coef"
  new: "\"entropy_coef\": loop.applied_entropy_coef"
Bad tokens logged as capped:
  at: [metrics/cispo, metrics, reference/metrics.py]
  old: " < ratio) & (batch.advantages_B1 > 0)"
  new: " < ratio)"
VESPO's weight logged by token:
  at: [metrics/vespo, metrics, reference/metrics.py]
  old: mean", vespo_weight(batch, config))
  new: mean", vespo_weight(batch, config).expand_as(batch.mask_BT))
RLOO's KL logged by completion:
  at: [metrics/rloo, metrics, reference/trainer.py]
  old: groups.kl_PG.sum() / groups.lengths_PG.sum().clamp(min=1)
  new: groups.kl_PG.mean()
The optimizer not resumed:
  at: [resume/between-rollouts, update, reference/extras/checkpoint.py]
  old: "    load_moments(trainer.optimizer, state[\"moments\"])\n"
  new: ""
The data replayed on resume:
  at: [resume/between-rollouts, masks, reference/extras/checkpoint.py]
  old: islice(trainer.batches, trainer.loop.rollouts_taken)
  new: '[]'
The resumed weights taken as the reference:
  at: [resume/lora, loss, reference/extras/checkpoint.py]
  old: state[kind][name]
  new: state["weights"][name]
The rollout in use not resumed:
  at: [resume/reused-rollout, masks, reference/extras/checkpoint.py]
  old: "\"unused\", "
  new: ""
The synced reference not resumed:
  at: [resume/synced-reference, loss, reference/extras/checkpoint.py]
  old: 'for kind in ("weights", "ref_weights"):'
  new: 'for kind in ("weights",):'
The entropy coefficient not resumed:
  at: [resume/adaptive-entropy, loss, reference/extras/checkpoint.py]
  old: ', "entropy_coef", "applied_entropy_coef"'
  new: ""
Sampling without the temperature:
  at: [sampling/temperature, sampling, reference/sampling.py]
  old: logits_GV, config.temperature, config.top_k,
  new: logits_GV, 1, config.top_k,
A top-k of 50 by default:
  at: [sampling/temperature, sampling, reference/sampling.py]
  old: logits_GV, config.temperature, config.top_k,
  new: logits_GV, config.temperature, config.top_k or 50,
One seed for a group:
  at: [sampling/temperature, sampling, reference/sampling.py]
  old: '[seed, rollout, prompt, sample]'
  new: '[seed, rollout, prompt]'
The same seeds at every step:
  at: [sampling/independent, sampling, reference/sampling.py]
  old: '[seed, rollout, prompt, sample]'
  new: '[seed, prompt, sample]'
One seed for two completions:
  at: [sampling/independent, sampling, reference/sampling.py]
  old: rollout, prompt, sample]
  new: rollout, prompt, sample // 2]
top-k keeps one more:
  at: [sampling/top-k, sampling, reference/sampling.py]
  old: "min(top_k, "
  new: "min(top_k + 1, "
top-p drops the token that crosses it:
  at: [sampling/top-p, sampling, reference/sampling.py]
  old: needed_B1 - 1
  new: (needed_B1 - 2).clamp(min=0)
min-p from the mean:
  at: [sampling/min-p, sampling, reference/sampling.py]
  old: min_p * probs_BV.amax(
  new: min_p * probs_BV.mean(
No renormalising between filters:
  at: [sampling/all-filters, sampling, reference/sampling.py]
  old: kept_BV / kept_BV.sum(dim=-1, keepdim=True)
  new: kept_BV
A sampler with stale weights:
  at: [sampling/fresh-weights, sampling, reference/trainer.py]
  old: partial(generate, self.model,
  new: partial(generate, deepcopy(self.model),
GRPO not divided by the accumulation:
  at: [objective/accumulated-grpo, gradient, reference/trainer.py]
  old: (loss / args.gradient_accumulation_steps).backward()
  new: (loss / (1 if getattr(args, "loss_type", "") == "grpo" else args.gradient_accumulation_steps)).backward()
Dr. GRPO not divided by the accumulation:
  at: [objective/accumulated-dr-grpo, gradient, reference/trainer.py]
  old: (loss / args.gradient_accumulation_steps).backward()
  new: (loss / (1 if getattr(args, "loss_type", "") == "dr_grpo" else args.gradient_accumulation_steps)).backward()
CISPO not divided by the accumulation:
  at: [objective/accumulated-cispo, gradient, reference/trainer.py]
  old: (loss / args.gradient_accumulation_steps).backward()
  new: (loss / (1 if getattr(args, "loss_type", "") == "cispo" else args.gradient_accumulation_steps)).backward()
SAPO not divided by the accumulation:
  at: [objective/accumulated-sapo, gradient, reference/trainer.py]
  old: (loss / args.gradient_accumulation_steps).backward()
  new: (loss / (1 if getattr(args, "loss_type", "") == "sapo" else args.gradient_accumulation_steps)).backward()
VESPO not divided by the accumulation:
  at: [objective/accumulated-vespo, gradient, reference/trainer.py]
  old: (loss / args.gradient_accumulation_steps).backward()
  new: (loss / (1 if getattr(args, "loss_type", "") == "vespo" else args.gradient_accumulation_steps)).backward()
LUSPO not divided by the accumulation:
  at: [objective/accumulated-luspo, gradient, reference/trainer.py]
  old: (loss / args.gradient_accumulation_steps).backward()
  new: (loss / (1 if getattr(args, "loss_type", "") == "luspo" else args.gradient_accumulation_steps)).backward()
CISPO always by token:
  at: [objective/sequence-ratio-cispo, loss, reference/losses.py]
  old: importance_ratio(batch, config).detach()
  new: batch.log_ratio_BT.exp().detach()
SAPO always by token:
  at: [objective/sequence-ratio-sapo, loss, reference/losses.py]
  old: (importance_ratio(batch, config) - 1)
  new: (batch.log_ratio_BT.exp() - 1)
Advantages clamped at 100:
  at: [rewards/outlier-unscaled, advantages, reference/advantages.py]
  old: "flatten(), config)\n    return advantages_PG"
  new: "flatten(), config)\n    return advantages_PG.clamp(-100, 100)"
Rows shuffled after they are repeated:
  at: [rewards/shuffled, advantages, reference/trainer.py]
  old: for row in next(self.batches) for _ in range(self.args.num_generations)]
  new: for row in next(self.batches) for _ in range(self.args.num_generations)] if not self.args.shuffle_dataset else next(self.batches) * self.args.num_generations
Rows drawn with replacement:
  at: [rewards/shuffled, masks, reference/prompts.py]
  old: torch.randperm(count, generator
  new: torch.randint(count, (count,), generator
Rewards get another row's prompt:
  at: [rewards/text, rewards, grpo_runtime/rewards/functions.py]
  old: copy_data(row["prompt"]) for row in rows
  new: copy_data(row["prompt"]) for row in rows[::-1]
A new shuffle on resume:
  at: [resume/shuffled, masks, reference/extras/checkpoint.py]
  old: islice(trainer.batches, trainer.loop.rollouts_taken)
  new: islice(trainer.batches, trainer.loop.rollouts_taken + 4)
Tool tokens in the entropy quantile:
  at: [masks/tool-tokens-in-masks, loss, reference/objective.py]
  old: batch.entropy_BT[batch.mask_BT].quantile
  new: batch.entropy_BT[(batch.mask_BT.flip(1).cumsum(1).flip(1) > 0)].quantile
Tool tokens in the off-policy mean:
  at: [masks/tool-tokens-in-masks, loss, reference/objective.py]
  old: batch.mean_B1(sampled_BT - batch.log_probs_BT)
  new: ((batch.old_log_probs_BT - batch.log_probs_BT) * (span := (batch.mask_BT.flip(1).cumsum(1).flip(1) > 0))).sum(1, True) / span.sum(1, True).clamp(min=1)
Tool tokens in BNPO's count:
  at: [masks/tool-tokens-in-masks, loss, reference/losses.py]
  old: batch.mask_BT.sum().clamp(min=1)
  new: (batch.mask_BT.flip(1).cumsum(1).flip(1) > 0).sum().clamp(min=1)
The checkpoint's top-k applied:
  at: [sampling/checkpoint-settings, sampling, reference/sampling.py]
  old: config.temperature, config.top_k,
  new: config.temperature, config.top_k or model.generation_config.top_k,
A prompt cut from the right:
  at: [truncation/from-the-left, masks, reference/prompts.py]
  old: return [token for index, token in enumerate(tokens) if index not in dropped]
  new: return tokens[:target_length]
Protected tokens on top of the length:
  at: [truncation/chat-markers, masks, reference/prompts.py]
  old: len(tokens) - target_length
  new: len(tokens) - target_length - needed
A slice from -0 keeps every other token:
  at: [truncation/only-protected, masks, reference/prompts.py]
  old: len(tokens) - target_length
  new: (len(tokens) - target_length) * (needed < target_length)
Padding counted as protected:
  at: [truncation/protected-padding, masks, reference/trainer.py]
  old: truncated(ids, limit, protected, index // size)
  new: truncated(ids, limit - (0 in protected) * (len(ids) < max(map(len, prompt_ids))), protected, 0)
A prompt of exactly the length counted as cut:
  at: [truncation/count, metrics, reference/trainer.py]
  old: len(ids) > limit
  new: len(ids) >= limit
Protected tokens ignored:
  at: [truncation/rloo, masks, reference/trainer.py]
  old: set(args.protected_tokens or [])
  new: set()
A transpose restored with its base's layout:
  at: [offload/full, gradient, reference/extras/offload.py]
  old: tensor.detach().to("cpu", copy=True)
  new: torch.empty_like(tensor).copy_(tensor).as_strided(tensor.shape, tensor.contiguous().stride())
Activations offloaded in bf16:
  at: [offload/rloo, gradient, reference/extras/offload.py]
  old: tensor.detach().to("cpu", copy=True)
  new: (tensor.bfloat16().float() if tensor.is_floating_point() else tensor).detach()
One host buffer for every tensor of a shape:
  at: [offload/checkpointed, gradient, reference/extras/offload.py]
  old: tensor.detach().to("cpu", copy=True)
  new: vars(pack).setdefault((tensor.shape, tensor.dtype, tensor.is_leaf), tensor.detach().clone())
The offloader skips CPU tensors:
  at: [offload/bytes, memory, reference/extras/offload.py]
  old: '"cpu", copy=True'
  new: '"cpu"'
Weights offloaded:
  at: [offload/bytes, memory, reference/extras/offload.py]
  old: " or is_view_of_parameter(tensor)"
  new: ""
The name of torch.compile's wrapper saved:
  at: [offload/names, saved, reference/extras/param_names.py]
  old: '    "OptimizedModule": "_orig_mod",'
  new: ""
The stale copy of a module saved:
  at: [offload/adapter-names, saved, reference/extras/saving.py]
  old: "state_dict={name: gathered[weight] for name, weight in state.items()}"
  new: 'state_dict={name: gathered[state[name.replace("modules_to_save.default", "original_module")]] for name in state}'
Replicas that never sum their gradients:
  at: [sharding/replicas-lora, update, reference/extras/parallel.py]
  old: "elif self.dp_size > 1:"
  new: "elif False:"
Replicas that take the largest of their gradients:
  at: [sharding/replicas, update, reference/extras/parallel.py]
  old: dist.all_reduce(gradient, group=self.mesh["data"].get_group())
  new: dist.all_reduce(gradient, dist.ReduceOp.MAX, group=self.mesh["data"].get_group())
A rank saves its own shard:
  at: [sharding/fsdp-lora, saved, reference/extras/saving.py]
  old: full_tensor(weight).cpu()
  new: weight.detach().to_local()
Each rank clips by its own shard's norm:
  at: [sharding/fsdp-full, update, reference/extras/parallel.py]
  old: full_tensor(gradient.square().sum())
  new: local_shard(gradient).square().sum()
A per-head norm's gradient left partial:
  at: [sharding/tensor-parallel, update, reference/extras/parallel.py]
  old: self.per_head.append(module)
  new: pass
FSDP asked for and not applied:
  at: [sharding/2d-lora, memory, reference/extras/parallel.py]
  old: wants_fsdp(config.runtime) and self.dp_size > 1
  new: "False"
Moments resumed into the wrong shards:
  at: [sharding/resume, update, reference/extras/checkpoint.py]
  old: shard_like(weights[index], value)
  new: shard_like(weights[index], value.flip(0))
The mean of the replicas' gradients taken for their sum:
  at: [sharding/rloo, gradient, reference/extras/parallel.py]
  old: dist.all_reduce(gradient, group=self.mesh["data"].get_group())
  new: dist.all_reduce(gradient.div_(self.dp_size), group=self.mesh["data"].get_group())
Two ranks share the seeds of a group that spans them:
  at: [sharding/sampling, sampling, reference/sampling.py]
  old: '[seed, rollout, prompt, sample]'
  new: '[seed, rollout, prompt, sample % 16 if prompt == 1 else sample]'
Weights gathered again for each prompt:
  at: [sharding/sampling, gathers, reference/sampling.py]
  old: "        group: Tokens = "
  new: "        [each.reshard() for each in model.modules() if hasattr(each, 'reshard')]\n        group: Tokens = "
Weights sent only once:
  at: [sync/full, sync, grpo_runtime/vllm/weight_sync.py]
  old: if self.published != (step, log_probs)
  new: if self.published is None
Old weight files kept:
  at: [sync/full, sync, grpo_runtime/vllm/server_state.py]
  old: "        remove_versions(version.folder.parent, self.run_prefix, keep=version.folder.name)\n"
  new: ""
The checkpoint on disk reloaded after the sync:
  at: [sync/full, sync, grpo_runtime/vllm/server_state.py]
  old: "        self.is_loaded = True\n"
  new: |2
            self.is_loaded = True
            self.client.call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": self.base}})
The base model sampled in place of the adapter:
  at: [sync/adapter, sync, grpo_runtime/vllm/server_state.py]
  old: 'request = requests[index] | {"model": self.model}'
  new: 'request = requests[index] | {"model": self.base}'
The adapter's scale left out:
  at: [sync/adapter, sync, reference/extras/weight_sync.py]
  old: " * layer.scaling[key]"
  new: ""
  blind: true
Old adapters never unloaded:
  at: [sync/adapter, sync, grpo_runtime/vllm/server_state.py]
  old: "if name.startswith(self.run_prefix) and name != folder.name:"
  new: "if False:"
Every weight sent for an adapter:
  at: [sync/adapter, sync, grpo_runtime/vllm/weight_sync.py]
  old: not reason and config.vllm_sync != "merged"
  new: "False"
The adapter unmerged before it is sent:
  at: [sync/merged, sync, reference/extras/weight_sync.py]
  old: "        each.merge()\n"
  new: "        each.merge(), each.unmerge()\n"
  blind: true
The live model merged and unmerged:
  at: [sync/merged, sync, reference/extras/weight_sync.py]
  old: "    layer = deepcopy(layer, {"
  new: "    layer.merge(), layer.unmerge()\n    layer = deepcopy(layer, {"
The frozen copy of a module sent:
  at: [sync/modules-to-save, sync, reference/extras/weight_sync.py]
  old: yield bare, full_tensor(tensor).cpu()
  new: yield bare, state[name.replace("modules_to_save.default", "original_module")].detach()
  blind: true
A tied weight sent under one name:
  at: [sync/tied, sync, reference/extras/weight_sync.py]
  old: self.model.state_dict(keep_vars=True)
  new: dict(self.model.named_parameters())
  blind: true
Wrappers left in the names that are sent:
  at: [sync/wrappers, sync, reference/extras/weight_sync.py]
  old: yield bare, full_tensor(tensor).cpu()
  new: yield next(n for n, w in self.model.named_parameters() if w is tensor), full_tensor(tensor).cpu()
  blind: true
Wrappers left in an adapter's names:
  at: [sync/wrappers-adapter, sync, reference/extras/weight_sync.py]
  old: adapter[str(self.name_of(path))]
  new: adapter[path.removeprefix("base_model.model.")]
  blind: true
One shard of each weight sent:
  at: [sync/fsdp-merged, sync, reference/extras/weight_sync.py]
  old: yield bare, full_tensor(tensor).cpu()
  new: yield bare, tensor.detach().to_local()
  blind: true
One shard of the adapter sent:
  at: [sync/fsdp-adapter, sync, reference/extras/weight_sync.py]
  old: full_tensor(layer.lora_B[key].weight)
  new: layer.lora_B[key].weight.detach().to_local().repeat(2, 1)
  blind: true
The prefix cache not cleared:
  at: [sync/prefix-cache, sync, grpo_runtime/vllm/server_state.py]
  old: self.client.call("/reset_prefix_cache", {})
  new: None
The temperature not sent:
  at: [sync/filters, sync, grpo_runtime/vllm/protocol.py]
  old: '"temperature": config.temperature, '
  new: ""
The filters taken for a gap:
  at: [sync/filters, metrics, reference/trainer.py]
  old: "if args.top_k or args.top_p < 1 or args.min_p:"
  new: "if False:"
One stop token sent:
  at: [sync/stop-tokens, sync, grpo_runtime/vllm/protocol.py]
  old: '"stop_token_ids": sorted(stop_ids)'
  new: '"stop_token_ids": sorted(stop_ids)[:1]'
A sync only at odd steps:
  at: [sync/reused-rollouts, sync, grpo_runtime/vllm/weight_sync.py]
  old: if self.published != (step, log_probs)
  new: if self.published is None or step % 2
The weights sent before the checkpoint is loaded:
  at: [sync/resume, sync, reference/extras/checkpoint.py]
  old: "    check_fits(state,"
  new: "    trainer.server.sync(0)\n    trainer.server.sync = lambda step: vars(trainer.server).pop('sync')\n    check_fits(state,"
No sync under RLOO:
  at: [sync/rloo, sync, grpo_runtime/vllm/weight_sync.py]
  old: if self.published != (step, log_probs)
  new: if self.published is None or hasattr(self.config, "loss_type") and self.config.loss_type == "dapo"
No wait for the server:
  at: [sync/late-server, recovery, grpo_runtime/vllm/client.py]
  old: "while not self.is_up():"
  new: "while False:"
No second try at a sync:
  at: [sync/killed, recovery, grpo_runtime/vllm/server_state.py]
  old: "        self.retrying(self.check_label)\n"
  new: "        self.load(version)\n"
A restart not noticed:
  at: [sync/restarted, sync, grpo_runtime/vllm/server_state.py]
  old: "            self.check_label()  # Only now is it known which weights answered.\n"
  new: ""
A lost adapter not loaded again:
  at: [sync/restarted-adapter, recovery, grpo_runtime/vllm/server_state.py]
  old: self.is_loaded = self.still_has(self.version)
  new: pass
No time limit on a request:
  at: [sync/slow, recovery, grpo_runtime/vllm/client.py]
  old: timeout=(min(CONNECT_SECONDS, seconds), seconds)
  new: timeout=None
The count of completions not checked:
  at: [sync/malformed, recovery, grpo_runtime/vllm/protocol.py]
  old: '!= list(range(request["n"]))'
  new: "== []"
A token outside the vocabulary let through:
  at: [sync/malformed, recovery, grpo_runtime/vllm/protocol.py]
  old: 0 <= token < vocabulary
  new: 0 <= token
No merging when an adapter is refused:
  at: [sync/no-adapters, recovery, grpo_runtime/vllm/weight_sync.py]
  old: if self.config.vllm_sync == "adapter" or
  new: if True or
No trial update:
  at: [sync/deaf, refusal, grpo_runtime/vllm/weight_sync.py]
  old: max(noise, self.trial(log_probs, limit))
  new: noise
The server checked only at the start:
  at: [sync/stale, refusal, grpo_runtime/vllm/weight_sync.py]
  old: self.limit or 0
  new: "1e9"
The server's word taken for an adapter:
  at: [sync/unbound-module, refusal, grpo_runtime/vllm/server_state.py]
  old: "        self.verify(version)\n"
  new: "        version.is_adapter or self.verify(version)\n"
Any gap taken for noise:
  at: [sync/another-model, refusal, grpo_runtime/vllm/weight_sync.py]
  old: FIRST_LIMIT_IN_16_BITS = 0.01, 0.25
  new: FIRST_LIMIT_IN_16_BITS = 9, 9
The server's tokenizer not checked:
  at: [sync/another-tokenizer, refusal, grpo_runtime/vllm/server_state.py]
  old: "if not is_same:"
  new: "if False:"
Raw log-probs taken for the sampler's:
  at: [sync/raw-log-probs, refusal, grpo_runtime/vllm/server_state.py]
  old: "if changed and not self.is_processed:"
  new: "if False:"
A missing development mode not named:
  at: [sync/no-dev-mode, refusal, grpo_runtime/vllm/client.py]
  old: '"VLLM_SERVER_DEV_MODE=1"'
  new: '"other flags"'
Merging in spite of vllm_sync:
  at: [sync/no-lora-updating, refusal, grpo_runtime/vllm/weight_sync.py]
  old: if self.config.vllm_sync == "adapter" or
  new: if False or
No checkpoint when the server is gone:
  at: [sync/gone, refusal, grpo_runtime/checkpoint/manager.py]
  old: "{save()}"
  new: "{self.folder()}"
The correction upside down:
  at: [sync/correction-token-truncate, loss, reference/objective.py]
  old: batch.old_log_probs_BT - batch.sampler_log_probs_BT
  new: batch.sampler_log_probs_BT - batch.old_log_probs_BT
A ratio out of range truncated in place of masked:
  at: [sync/correction-token-mask, loss, reference/objective.py]
  old: torch.where(truncated == raw, raw, 0)
  new: truncated
A completion's ratio from the mean of its tokens:
  at: [sync/correction-sequence-truncate, loss, reference/objective.py]
  old: batch.sum_B1(gap_BT)
  new: batch.mean_B1(gap_BT)
The correction's lower limit left out:
  at: [sync/correction-sequence-mask, loss, reference/objective.py]
  old: config.vllm_importance_sampling_clip_min or 0
  new: "0"
The correction from the current policy:
  at: [sync/correction-reused, loss, reference/objective.py]
  old: batch.old_log_probs_BT -
  new: batch.log_probs_BT.detach() -
VESPO corrected twice:
  at: [sync/correction-vespo, loss, reference/objective.py]
  old: ' and config.loss_type != "vespo"'
  new: ""
The off-policy mask blind to the sampler:
  at: [sync/correction-off-policy-mask, loss, reference/objective.py]
  old: if batch.sampler_log_probs_BT is None else
  new: if True else
A flat group replaced by any other:
  at: [rewards/dynamic-sampling, masks, reference/trainer.py]
  old: find(more, flat=False)
  new: find(more, flat=True)
Rounding blown up in a group of equal rewards:
  at: [rewards/flat-group-rounding, advantages, reference/advantages.py]
  old: advantages_PG = advantages_PG / divisor(rewards_PG, config)
  new: advantages_PG = centred(rewards_PG.float()) / divisor(rewards_PG, config).where(std(rewards_PG) > 1e-7, 1e-6)
The RoPE base taken for 1,000,000:
  at: [logprobs/rope-base, log-probs, reference/model.py]
  old: return model.eval()
  new: model.model.rotary_emb.inv_freq = 1e6 ** -(torch.arange(4) / 4); return model.eval()
The checkpointing wrapper left in the names that are sent:
  at: [sync/checkpoint-wrapper, sync, reference/extras/weight_sync.py]
  old: yield bare, full_tensor(tensor).cpu()
  new: yield next(n for n, w in self.model.named_parameters() if w is tensor), full_tensor(tensor).cpu()
  blind: true
One shard of each trained weight sent:
  at: [sync/fsdp-full, sync, reference/extras/weight_sync.py]
  old: yield bare, full_tensor(tensor).cpu()
  new: yield bare, tensor.detach().to_local()
  blind: true
Each rank clips by its own shard of the adapter:
  at: [sharding/fsdp-adapter, update, reference/extras/parallel.py]
  old: full_tensor(gradient.square().sum())
  new: local_shard(gradient).square().sum()
Weight decay by default:
  at: [defaults/steps, update, reference/config.py]
  old: "weight_decay: float = 0.0"
  new: "weight_decay: float = 0.01"
A mean by micro-batch by default:
  at: [defaults/accumulated, loss, reference/config.py]
  old: 'loss_type: str = "dapo"'
  new: 'loss_type: str = "bnpo"'
A narrow clip by default:
  at: [defaults/reused, loss, reference/config.py]
  old: "epsilon: float = 0.2"
  new: "epsilon: float = 0.1"
No bias correction of the KL by default:
  at: [defaults/kl, update, reference/config.py]
  old: "use_bias_correction_kl: bool = True"
  new: "use_bias_correction_kl: bool = False"
A limit on the gradient that is always the default:
  at: [defaults/gradient-clipping, update, reference/trainer.py]
  old: self.args.max_grad_norm or math.inf
  new: "1.0"
Dr. GRPO's constant taken from the micro-batch:
  at: [defaults/dr-grpo, loss, reference/losses.py]
  old: / config.max_completion_length
  new: / losses_BT.shape[1]
The top_k of transformers by default:
  at: [defaults/filters, sampling, reference/config.py]
  old: "top_k: int = 0"
  new: "top_k: int = 50"
A cooler temperature by default:
  at: [defaults/sampling, sampling, reference/config.py]
  old: "temperature: float = 1.0\n    top_k"
  new: "temperature: float = 0.8\n    top_k"
