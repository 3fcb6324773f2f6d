# Where verl 0.9 differs from the reference. `--known verl` reads this file, and reproductions/ has each `fault`.
rewards/flat-group-rounding:
  fault: equal_rewards
  stage: advantages
  when: ["reward=flat,group=7|3|16"]
  reason: >
    The mean of equal rewards is rounded in fp32, and what is left is divided by 1e-6.
    So a group that should teach nothing gets advantages of 0.01 to 0.06.
logprobs/gpt2: &gpt2
  fault: gpt2
  stage: run
  error: num_key_value_heads
  when: family=gpt2
  reason: >
    verl's patch for attention reads num_key_value_heads, which GPT-2's config lacks.
logprobs/dropout: *gpt2
logprobs/dropout-disabled: *gpt2
logprobs/lfm2:
  fault: packing
  stage: log-probs
  when: family=lfm2|qwen3.5
  reason: >
    verl packs a micro-batch into one sequence by default, and a convolution or linear attention then reads the
    sample before. It guards against this only in Qwen3.5's multimodal class.
logprobs/attention-dropout-disabled:
  fault: dropout
  stage: log-probs
  when: [dropout=attention, dropout=lora]
  reason: >
    verl trains with dropout on and takes the old log-probs with it off, so an on-policy ratio is not 1.
defaults/gradient-clipping:
  fault: grad_clip
  stage: update
  reason: >
    actor.grad_clip is documented and accepted, but only actor.optim.clip_grad is read.
defaults/dr-grpo:
  fault: dr_grpo_scale
  stage: loss
  reason: >
    With loss_scale_factor unset, Dr. GRPO divides by each micro-batch's longest completion,
    and not by response_length as its docs say.
case/adapter=embeddings:
  fault: lora_on_embeddings
  stage: run
  error: layout differs
  reason: >
    With strategy=fsdp2, LoRA on untied embeddings ends in a TypeError when the layer is sharded.
case/batches=one-prompt,passes=2,epochs=wrapping,correction=sequence_mask:
  fault: all_masked
  stage: run
  error: division by zero
  when: correction=sequence_mask
  reason: >
    If the correction masks every completion of a rollout, a metric divides by zero and the run ends.
