# Where Unsloth 2026.10 differs from the reference. `--known unsloth` reads this file, and reproductions/ has each
# `fault`.
logprobs/lfm2:
  fault: packing
  stage: gradient
  when: family=lfm2|qwen3.5
  reason: >
    Unsloth packs a micro-batch into one sequence if the log-probs stay near enough, and a convolution or linear
    attention then reads the sample before. This was seen on a model that FastLanguageModel had not loaded.
    UNSLOTH_GRPO_SEQ_PACKING=0 turns it off.
case/kl,replies=specials:
  fault: pad_tokens
  stage: loss
  when:
    - replies=specials,passes=2
    - replies=specials,batches=two-steps|straddling
    - tokenizer=pad-is-eos|no-pad,kl
    - tokenizer=pad-is-eos|no-pad,passes=2
    - tokenizer=pad-is-eos|no-pad,batches=two-steps|straddling
    - sampler  # A tiny model draws the pad token often.
  reason: >
    Once old or reference log-probs are needed, padding is found by its id. So a completion loses any pad token that it
    has, and its stop token if that is the pad token. A pad token that is drawn last is lost in any run.
logprobs/dropout:
  fault: dropout
  stage: loss
  when: dropout=lora
  reason: >
    Dropout stays on unless disable_dropout is set, so the ratio and the KL measure noise.
logprobs/attention-dropout-disabled:
  fault: dropout
  stage: gradient
  when: dropout=attention
  reason: >
    disable_dropout reaches only torch.nn.Dropout layers, and most models keep attention_dropout as a number.
masks/end-of-turn:
  fault: end_of_turn
  stage: masks
  when: stops=end-of-turn
  reason: >
    A reply goes on past the token that ends a turn, unless the checkpoint lists it. Later releases of TRL stop there.
metrics/flat-groups:
  fault: flat_groups
  stage: metrics
  when: ["reward=flat,advantages=batch", "reward=binary|flat"]
  metrics: frac_reward_zero_std
  reason: >
    With scale_rewards="batch", it tests the spread of the whole rollout, and not that of each group.
resume/reused-rollout:
  fault: resumed_rollout
  stage: masks
  when: ["passes=2,resume", "batches=two-steps|straddling,resume"]
  reason: >
    The rollout that is in use is not saved, so a resumed run samples again and takes the result as on-policy.
resume/synced-reference:
  fault: resumed_reference
  stage: loss
  when: resume=after-2,reference=synced
  reason: >
    The reference policy is not saved, so a resumed run loses every sync.
sampling/checkpoint-min-p:
  fault: generation_config
  stage: sampling
  when: checkpoint=min-p
  reason: >
    min_p is left unset for generate, which then takes the checkpoint's.
sampling/checkpoint-no-repeat:
  fault: generation_config
  stage: sampling
  when: checkpoint=no-repeat
  reason: >
    Only some of the checkpoint's generation config is overridden, so its no_repeat_ngram_size shapes the samples.
models/activated-lora:
  fault: activated_lora
  stage: run
  error: gradient checkpointing
  when: adapter=activated
  reason: >
    It makes two passes with gradients before one backward pass, which activated LoRA refuses under checkpointing.
models/merged-reference:
  fault: merged_reference
  stage: loss
  when: adapter=merged,kl
  reason: >
    The reference policy is loaded from disk again, so it lacks what was changed in memory.
evaluation/short-batch:
  fault: eval_reward
  stage: evaluation
  when: [evaluation=short-batch, "evaluation,reward=unscored", "evaluation,second_reward=partial"]
  reason: >
    eval_reward is the mean of each batch's mean, so a row counts for more in a batch that is short or partly unscored.
offload/names: &names
  fault: compiled_names
  stage: saved
  reason: >
    A layer that is wrapped by torch.compile is saved with `_orig_mod` in its names, and then does not load.
offload/adapter-names: *names
case/family=moe,adapter=none|merged,resume:
  fault: moe_resume
  reason: >
    transformers' Trainer saves a mixture's experts under other names than it loads them by, so a resume loses their training.
