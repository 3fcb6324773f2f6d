# Where Tunix 0.1 differs from the reference. `--known tunix` reads this file, and reproductions/ has each `fault`.
logprobs/rope-base:
  fault: rope_base
  stage: update
  reason: >
    Its Llama ignores rope_theta and uses 1,000,000, where Llama 3 has 500,000.
logprobs/temperature-old-and-reference: &temperature
  fault: old_log_probs
  stage: loss
  when: temperature,passes=2
  reason: >
    With num_iterations above 1, the old log-probs leave out the temperature, which is 0.9 by default.
defaults/reused: *temperature
masks/sampled-pad: &pad
  fault: pad_tokens
  stage: masks
  when: [replies=specials, tokenizer=pad-is-eos|no-pad, sampler]  # A tiny model draws the pad token often.
  reason: >
    Its masks compare each token with the pad token. Where that is also EOS, a prompt's and a completion's are lost.
masks/eos-in-prompt: *pad
invariance/pad-is-eos: *pad
defaults/sampling: &stop
  fault: stop_token
  stage: masks
  reason: >
    Its sampler cuts the stop token off a completion, so stopping is never trained.
defaults/filters: *stop
sampling/independent:
  fault: same_seed
  stage: sampling
  reason: >
    Its sampler starts every rollout from the same seed, so a prompt that comes again gets the same random numbers.
