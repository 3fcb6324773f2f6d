# Both forms of an entry
logprobs/gpt2: Left padding shifts the positions.
metrics/flat-groups:
  stage: metrics
  reason: The spread is that of the whole rollout.
