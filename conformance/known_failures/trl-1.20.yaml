# Where TRL 1.20 differs from the reference. `--known trl` reads this file, and docs/guide/trl.md reproduces each.
logprobs/gpt2:
  stage: log-probs
  when: family=gpt2
  reason: >
    TRL pads prompts on the left and passes no position ids when it scores them,
    so a model with absolute positions is trained at shifted ones.
logprobs/dropout:
  stage: log-probs
  when: dropout=lora
  reason: >
    TRL leaves dropout on unless disable_dropout is set, so the ratio and the KL measure noise.
logprobs/attention-dropout-disabled:
  stage: log-probs
  when: dropout=attention
  reason: >
    TRL's disable_dropout reaches only torch.nn.Dropout layers, and most models keep attention_dropout as a number.
masks/overflow-in-tool-tokens:
  stage: loss
  reason: >
    TRL applies env_mask after exp(), so an overflow at a tool's token turns every weight to NaN.
metrics/flat-groups:
  stage: metrics
  when: ["reward=flat,advantages=batch", "reward=binary|flat"]
  metrics: frac_reward_zero_std
  reason: >
    With scale_rewards="batch", TRL tests the spread of the whole rollout, and not that of each group.
    And in fp32, equal rewards can have a spread that it does not take for zero.
resume/reused-rollout:
  stage: masks
  when: ["passes=2,resume", "batches=two-steps|straddling,resume"]
  reason: >
    TRL does not save the rollout that is in use, so a resumed run samples again and takes the result as on-policy.
resume/synced-reference:
  stage: loss
  when: resume=after-2,reference=synced
  reason: >
    TRL does not save the reference policy, so a resumed run loses every sync.
sampling/checkpoint-min-p:
  stage: sampling
  when: checkpoint=min-p
  reason: >
    TRL leaves min_p unset for generate, which then takes the checkpoint's.
sampling/checkpoint-no-repeat:
  stage: sampling
  when: checkpoint=no-repeat
  reason: >
    TRL overrides only some of the checkpoint's generation config, so its no_repeat_ngram_size shapes the samples.
models/pissa-reference:
  stage: loss
  when: adapter=pissa,kl
  reason: >
    TRL takes the model with its adapter off as the reference policy. With PiSSA that lacks the principal components.
models/merged-reference:
  stage: loss
  when: adapter=merged,kl
  reason: >
    TRL loads the reference policy from disk again, so it lacks what was changed in memory.
evaluation/short-batch:
  stage: evaluation
  when: [evaluation=short-batch, "evaluation,reward=unscored", "evaluation,second_reward=partial"]
  reason: >
    TRL's eval_reward is the mean of each batch's mean, so a row counts for more in a batch that is short or partly unscored.
case/adapter=embeddings|ia3,kl:
  stage: loss
  reason: >
    TRL copies a trained adapter to make the reference policy, and leaves out IA3's vectors and LoRA on embeddings.
case/batches=accumulated|singles|two-rollouts|straddling,entropy:
  stage: metrics
  metrics: policy_loss
  reason: >
    TRL logs policy_loss after dividing it by gradient_accumulation_steps.
case/adapter=activated,evaluation:
  stage: run
  reason: >
    With gradient checkpointing, which is on by default, activated LoRA's hooks outlive an evaluation's passes.
case/truncated=masked,group=2,batches=accumulated:
  stage: metrics
  when: truncated
  metrics: [kl, entropy, "clip_ratio/*", cispo_clip_ratio, "vespo/*"]
  reason: >
    In a micro-batch that is one token wide, TRL counts masked completions in the means that it logs.
case/family=moe,adapter=none|merged,resume:
  reason: >
    transformers' Trainer saves a mixture's experts under other names than it loads them by, so a resume loses their training.
offload/names: &saved_names
  stage: saved
  reason: >
    A layer that is wrapped by torch.compile is saved with `_orig_mod` in its names, and then does not load.
offload/adapter-names: *saved_names
sync/wrappers: &synced_names
  stage: sync
  reason: >
    A layer that is wrapped by torch.compile is sent to vLLM with `_orig_mod` in its names.
sync/wrappers-adapter: *synced_names
sharding/sampling:
  stage: gathers
  reason: >
    Under FSDP2, generate all-gathers every layer again for each token. The samples are right, so this only costs time.
