"""From losses to updates: which rollouts make a step, the reference policy, and the optimizer."""

from .kinds import Parity
from .recordings import Recording
from .runs import ADAM, ADAPTIVE, BASE, KL, LORA, SYNCED

# Enough prompts that no epoch ends, where TRL takes a shorter step.
THREE_AND_FOUR = BASE.but(
    recording=Recording(prompt_words=(3, 11, 7, 14, 9, 5, 12, 4, 6, 13, 8, 10)),
    per_device_train_batch_size=4,
    gradient_accumulation_steps=4,
    steps_per_generation=3,
    max_steps=3,
)
ACCUMULATED = BASE.but(per_device_train_batch_size=4, steps_per_generation=2, gradient_accumulation_steps=4)
EVERYTHING = BASE.but(
    model=LORA,
    rewards=("spread", "sometimes"),
    reward_weights=[0.5, 2.0],
    multi_objective_aggregation="normalize_then_sum",
    per_device_train_batch_size=2,
    gradient_accumulation_steps=4,
    steps_per_generation=8,
    num_iterations=2,
    max_steps=4,
    temperature=0.9,
    loss_type="bnpo",
    importance_sampling_level="sequence",
    epsilon=0.5,
    epsilon_high=0.1,
    delta=1.3,
    beta=0.2,
    off_policy_mask_threshold=0.01,
    learning_rate=1.0,
    top_entropy_quantile=0.83,
    entropy_coef=0.1,
    mask_truncated_completions=True,
)

SCENARIOS = [
    Parity(
        "objective/rollout-over-two-steps",
        "The second half of a rollout is off-policy by the time it is trained on, and each half makes a full step.",
        BASE.but(steps_per_generation=2, max_steps=4),
        {"fresh rollouts": BASE.but(max_steps=4)},
    ),
    Parity(
        "objective/two-rollouts-in-a-step",
        "An update that takes two rollouts averages them.",
        BASE.but(steps_per_generation=1, gradient_accumulation_steps=2, max_steps=2),
        {"one normaliser": BASE.but(gradient_accumulation_steps=2, max_steps=2)},
    ),
    *(
        Parity(
            f"objective/accumulated-{name.replace('_', '-')}",
            f"With {name}, a step of two rollouts, each in two micro-batches, has the size of a step of one.",
            ACCUMULATED.but(loss_type=name),
            {"twice the step": ACCUMULATED.but(loss_type=name, learning_rate=0.5)},
        )
        for name in ("grpo", "dr_grpo", "cispo", "sapo", "vespo", "luspo")
    ),
    Parity(
        "objective/rollouts-across-steps",
        "With 3 micro-batches to a rollout and 4 to a step, what is left of a rollout after a step is off-policy.",
        THREE_AND_FOUR.but(loss_type="grpo"),
        {"no clipping": THREE_AND_FOUR.but(loss_type="grpo", epsilon=100.0)},
    ),
    Parity(
        "objective/reused-in-turn",
        "A reused rollout is trained on in full before any micro-batch of it comes again.",
        BASE.but(steps_per_generation=2, num_iterations=2, max_steps=4, loss_type="grpo"),
        {"used once": BASE.but(steps_per_generation=2, max_steps=4, loss_type="grpo")},
    ),
    Parity(
        "objective/lora-kl",
        "With LoRA only the adapter moves, and the reference policy is the initial adapter.",
        KL.but(model=LORA),
        {"no KL": KL.but(model=LORA, beta=0.0)},
    ),
    Parity(
        "objective/sync-reference",
        "Every few steps, the reference policy moves part of the way to the policy.",
        SYNCED,
        {
            "no sync": SYNCED.but(sync_ref_model=False),
            "a sync at every step": SYNCED.but(ref_model_sync_steps=1),
            "1 - alpha": SYNCED.but(ref_model_mixup_alpha=0.3),
        },
    ),
    Parity(
        "objective/adaptive-entropy",
        "The coefficient follows the last step's entropy, and applies only while that is under the target.",
        ADAPTIVE,
        {
            "a fixed coefficient": ADAPTIVE.but(use_adaptive_entropy=False),
            "always under the target": ADAPTIVE.but(entropy_target=9.0),
            "no upper limit": ADAPTIVE.but(entropy_coef_max=9.0),
        },
    ),
    Parity(
        "objective/everything",
        "The options hold together.",
        EVERYTHING,
        {
            "no bonus": EVERYTHING.but(entropy_coef=0.0),
            "no off-policy mask": EVERYTHING.but(off_policy_mask_threshold=9.0),
        },
    ),
    Parity(
        "objective/small-gradient",
        "A gradient within max_grad_norm is left as it is.",
        BASE.but(max_grad_norm=10.0),
        {"a clipped gradient": BASE.but(max_grad_norm=1.0)},
    ),
    Parity(
        "objective/gradient-clipping",
        "The summed gradient is clipped once, by its global norm.",
        BASE.but(max_grad_norm=0.5, gradient_accumulation_steps=2, learning_rate=1.0),
        {"no clipping": BASE.but(gradient_accumulation_steps=2, learning_rate=1.0)},
    ),
    Parity(
        "objective/schedule",
        "Each step takes its learning rate from the schedule.",
        BASE.but(lr_scheduler_type="cosine", warmup_steps=1, max_steps=4),
        {"a linear schedule": BASE.but(lr_scheduler_type="linear", warmup_steps=1, max_steps=4)},
    ),
    Parity(
        "objective/adamw",
        "AdamW keeps its moments, corrects their bias, and decays only matrices.",
        ADAM.but(weight_decay=0.1),
        {"no decay": ADAM, "another beta2": ADAM.but(weight_decay=0.1, adam_beta2=0.5)},
    ),
    Parity(
        "objective/bf16",
        "In bf16, several steps with KL stay as close to fp64 as the reference's do.",
        KL.but(bf16=True, learning_rate=0.05),
        {"twice the step": KL.but(learning_rate=0.1), "loss_type=grpo": KL.but(learning_rate=0.05, loss_type="grpo")},
    ),
    Parity(
        "objective/bf16-small-step",
        "In bf16, master weights keep an update that is below the spacing of bf16.",
        BASE.but(bf16=True, model=LORA, learning_rate=1e-3),
        {"no step": BASE.but(model=LORA, learning_rate=0.0)},
    ),
]
