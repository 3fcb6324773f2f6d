# Where TRL 1.20 differs from the reference: grpo-check trl --known examples/trl-known-failures.yaml
logprobs/gpt2: >
  TRL pads prompts on the left and passes no position ids when it scores them,
  so a model with absolute positions is trained at shifted ones.
