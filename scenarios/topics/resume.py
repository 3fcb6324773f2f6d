"""A run that is saved, and resumed in a new trainer, must go on as if uninterrupted."""

from ..kinds import Parity
from ..runs import ADAM, ADAPTIVE, BASE, LORA, REUSED, SHUFFLED, SYNCED

STATEFUL = ADAM.but(beta=0.5, lr_scheduler_type="linear", max_steps=4)

SCENARIOS = [
    Parity(
        "resume/between-rollouts",
        "The weights, the optimizer, the schedule, the position in the data and the reference policy are kept.",
        STATEFUL.but(interrupted_after=2),
        {"no KL": STATEFUL.but(beta=0.0), "no momentum": STATEFUL.but(adam_beta1=0.0)},
    ),
    Parity(
        "resume/shuffled",
        "The rest of a shuffled epoch takes the rows that it had not taken.",
        SHUFFLED.but(max_steps=4, interrupted_after=2),
        {"half the step": SHUFFLED.but(max_steps=4, learning_rate=0.125)},
    ),
    Parity(
        "resume/lora",
        "With LoRA, the reference policy is still the adapter that the run began with.",
        BASE.but(model=LORA, beta=0.5, max_steps=2, interrupted_after=1),
        {"no KL": BASE.but(model=LORA, max_steps=2)},
    ),
    Parity(
        "resume/reused-rollout",
        "A rollout that has a pass to go is kept, with the log-probs of the policy that sampled it.",
        REUSED.but(interrupted_after=1),
        {"no clipping": REUSED.but(epsilon=100.0)},
    ),
    Parity(
        "resume/synced-reference",
        "A reference policy that has moved is kept.",
        SYNCED.but(interrupted_after=2),
        {"no sync": SYNCED.but(sync_ref_model=False)},
    ),
    Parity(
        "resume/adaptive-entropy",
        "The entropy coefficient is kept, and so is whether it applies.",
        ADAPTIVE.but(interrupted_after=2),
        {"a fixed coefficient": ADAPTIVE.but(use_adaptive_entropy=False)},
        full_only=True,
    ),
]
