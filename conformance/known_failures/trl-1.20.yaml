# Where TRL 1.20 differs from the reference. `--known trl` reads this file, and docs/guide/trl.md reproduces each.
logprobs/gpt2:
  stage: log-probs
  reason: >
    TRL pads prompts on the left and passes no position ids when it scores them,
    so a model with absolute positions is trained at shifted ones.
logprobs/dropout:
  stage: log-probs
  reason: >
    TRL leaves dropout on unless disable_dropout is set, so the ratio and the KL measure noise.
logprobs/attention-dropout-disabled:
  stage: log-probs
  reason: >
    TRL's disable_dropout reaches only torch.nn.Dropout layers, and most models keep attention_dropout as a number.
masks/overflow-in-tool-tokens:
  stage: loss
  reason: >
    TRL applies env_mask after exp(), so an overflow at a tool's token turns every weight to NaN.
metrics/flat-groups:
  stage: metrics
  reason: >
    With scale_rewards="batch", TRL tests the spread of the whole rollout, and not that of each group.
resume/reused-rollout:
  stage: masks
  reason: >
    TRL does not save the rollout that is in use, so a resumed run samples again and takes the result as on-policy.
resume/synced-reference:
  stage: loss
  reason: >
    TRL does not save the reference policy, so a resumed run loses every sync.
