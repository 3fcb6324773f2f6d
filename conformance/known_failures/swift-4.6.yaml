# Where ms-swift 4.6 differs from the reference. `--known swift` reads this file, and reproductions/ has each `fault`.
objective/rollout-over-two-steps: &scale
  fault: dapo_scale
  stage: loss
  when: ["loss=dapo|cispo,batches=two-steps|two-rollouts|straddling"]
  reason: >
    The losses that divide by a rollout's tokens are scaled by gradient_accumulation_steps / steps_per_generation.
objective/two-rollouts-in-a-step: *scale
objective/accumulated-cispo: *scale
objective/off-policy-mask: &teacher
  fault: off_policy_mask
  stage: run
  error: teacher
  when: off_policy_mask
  reason: >
    A run with no teacher counts as having one, and is then refused off_policy_sequence_mask_delta.
objective/off-policy-mask-kl: *teacher
logprobs/attention-dropout-disabled:
  fault: dropout
  stage: log-probs
  when: [dropout=attention, dropout=lora]
  reason: >
    Dropout stays on while it scores, so the ratio and the KL measure noise.
masks/truncated: &last
  fault: last_token
  stage: masks
  when: truncated
  reason: >
    A completion whose stop token is in the last place counts as truncated, so overlong_filter drops it.
masks/truncated-kl: *last
masks/all-truncated: *last
masks/truncated-per-completion: *last
metrics/logged-values: &clipped
  fault: last_token
  stage: metrics
  when: plain
  metrics: completions/clipped_ratio
  reason: >
    completions/clipped_ratio counts a stop token in the last place as a truncation.
text/sampled-tokens: *clipped
masks/sampled-pad: &pad
  fault: pad_tokens
  stage: masks
  when: [replies=specials, tokenizer=pad-is-eos|no-pad]
  reason: >
    Without vLLM, every pad token is deleted from a completion. Where that is also EOS, the stop token is lost.
masks/eos-in-prompt: &pad_is_eos
  <<: *pad
  stage: run
  error: Size does not match
invariance/pad-is-eos: *pad_is_eos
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
sampling/checkpoint-no-repeat:
  fault: generation_config
  stage: sampling
  when: checkpoint=no-repeat
  reason: >
    Only some of the checkpoint's generation config is overridden, so its no_repeat_ngram_size shapes the samples.
defaults/filters:
  fault: top_k
  stage: sampling
  reason: >
    Without vLLM, top_k=-1 does not turn the filter off, as its docs say. It takes the checkpoint's top_k, or else 50.
sampling/min-p: &min_p
  fault: min_p
  stage: sampling
  when: sampler=min-p
  reason: >
    Without vLLM, min_p is accepted and never applied, and the checkpoint's is applied in its place.
sampling/all-filters: *min_p
sampling/checkpoint-min-p:
  <<: *min_p
  when: checkpoint=min-p
case/adapter,kl,reference=synced:
  fault: synced_reference
  stage: loss
  reason: >
    With an adapter, which is its default, sync_ref_model does nothing and says nothing.
case/family=moe,adapter=none,resume:
  fault: moe_resume
  reason: >
    transformers' Trainer saves a mixture's experts under other names than it loads them by, so a resume loses their training.
