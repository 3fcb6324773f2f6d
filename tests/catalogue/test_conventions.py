"""The conventions that only the oracle has. `nox -s conformance-peers` shows a real trainer passing with each."""

import pytest

from conformance.api.lookup import scenario_named
from conformance.checks.dispatch import judge
from conformance.subjects.reference import ReferenceSubject
from reference import GRPOTrainer


@pytest.mark.parametrize(
    ("scenario", "declared", "stage"),
    [
        ("objective/rollout-over-two-steps", {"token_mean_over": "step"}, "loss"),
        ("case/loss=grpo,kl=0.2", {"kl_mean": "tokens"}, "loss"),
        ("case/loss=grpo,entropy=bonus", {"entropy_mean": "loss"}, "loss"),
        ("objective/kl", {"kl_in_reward": True}, "advantages"),
        ("objective/one-step", {"advantage_clamp": 0.5}, "advantages"),
        ("rewards/unscored", {"unscored_as_zero": True}, "rewards"),
        ("objective/lora-kl", {"reference_without_adapter": True}, "loss"),
        ("case/passes=2,schedule=linear", {"schedule_by_rollout": True}, "update"),
        ("objective/adamw", {"decay_by_name": ["embed_tokens"]}, "update"),
    ],
)
def test_a_trainer_is_held_to_a_convention_that_it_declares(scenario, declared, stage):
    result = judge(
        scenario_named(scenario), ReferenceSubject(type("Declaring", (GRPOTrainer,), {"conformance": declared}))
    )
    assert (result.status, result.stage) == ("fail", stage), result.message
