"""From rewards to advantages."""

from .kinds import Parity
from .runs import BASE

TWO = BASE.but(rewards=("spread", "brevity"))

SCENARIOS = [
    Parity(
        "rewards/scale-batch",
        "scale_rewards='batch' divides by the spread of the whole rollout.",
        BASE.but(scale_rewards="batch"),
        {"by group": BASE, "unscaled": BASE.but(scale_rewards="none")},
    ),
    Parity(
        "rewards/scale-none",
        "scale_rewards='none' only subtracts the group's mean.",
        BASE.but(scale_rewards="none"),
        {"by group": BASE},
    ),
    Parity(
        "rewards/weights",
        "Several rewards are weighted and summed before they are compared.",
        TWO.but(reward_weights=[0.5, 2.0]),
        {"unweighted": TWO, "swapped": TWO.but(reward_weights=[2.0, 0.5])},
    ),
    Parity(
        "rewards/unscored",
        "A completion that no function scores is left out of its group, and is not a zero.",
        BASE.but(rewards=("sometimes",)),
        {"None as zero": BASE.but(rewards=("sometimes_zero",))},
    ),
    Parity(
        "rewards/flat-group",
        "A group of equal rewards gives no gradient, but its tokens still count in the normaliser.",
        BASE.but(rewards=("flat_for_some",)),
        {"the flat group dropped": BASE.but(rewards=("flat_for_some",), per_device_train_batch_size=4)},
    ),
    Parity(
        "rewards/flat-group-kl",
        "A group of equal rewards still has its KL term.",
        BASE.but(rewards=("flat_for_some",), beta=0.5, max_steps=2),
        {"no KL": BASE.but(rewards=("flat_for_some",), max_steps=2)},
    ),
    Parity(
        "rewards/tiny-spread",
        "1e-4 is added to the standard deviation.",
        BASE.but(rewards=("nearly_flat",)),
        {"unscaled": BASE.but(rewards=("nearly_flat",), scale_rewards="none")},
    ),
]
