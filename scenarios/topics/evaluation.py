"""Evaluation between steps."""

from ..generated.catalogue import named

SCENARIOS = [
    named(
        "evaluation/between-passes",
        "An evaluation changes nothing in the training, even of a rollout that is still in use.",
        "passes=2,evaluation=steps",
    ),
    named(
        "evaluation/short-batch",
        "eval_reward is the mean over all the completions, also when the last batch is short.",
        "evaluation=short-batch",
    ),
]
