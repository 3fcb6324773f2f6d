# Where OpenRLHF 0.11 differs from the reference. `--known openrlhf` reads this file, and reproductions/ has each `fault`.
rewards/flat-group-rounding: &equal
  fault: equal_rewards
  stage: advantages
  when: ["reward=flat,group=7|3|16"]
  reason: >
    The mean of equal rewards is rounded in fp32, and what is left is divided by 1e-9.
    So a group that should teach nothing gets advantages near 0.9, or as large as their limit of 10.
rewards/outlier: *equal
logprobs/dropout: &dropout
  fault: dropout
  stage: log-probs
  when: dropout=attention
  reason: >
    OpenRLHF trains with dropout on and takes the old log-probs with it off, so an on-policy ratio is not 1.
logprobs/dropout-disabled: *dropout
logprobs/attention-dropout-disabled: *dropout
