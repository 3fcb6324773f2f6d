"""The loss, the gradient and the update."""

from .kinds import Parity
from .runs import BASE, LORA

KL = BASE.but(beta=0.5, max_steps=3)
REUSED = BASE.but(num_iterations=2, max_steps=4)
# A large epsilon keeps Adam from turning the rounding noise of a gradient near zero into a whole step.
ADAM = BASE.but(
    optim="adamw_torch", learning_rate=0.05, adam_epsilon=0.03, adam_beta1=0.8, adam_beta2=0.95, max_steps=3
)
LOSS_TYPES = {
    "dapo": "Every token of a rollout counts the same.",
    "grpo": "Every completion counts the same.",
    "dr_grpo": "Tokens are summed, and divided by a constant.",
}

SCENARIOS = [
    *(
        Parity(
            f"objective/{name.replace('_', '-')}",
            claim,
            BASE.but(loss_type=name),
            {other: BASE.but(loss_type=other) for other in LOSS_TYPES if other != name},
            core=True,
        )
        for name, claim in LOSS_TYPES.items()
    ),
    Parity(
        "objective/kl",
        "The KL term pulls towards the model as it arrived.",
        KL,
        {"no KL": KL.but(beta=0.0), "no bias correction": KL.but(use_bias_correction_kl=False)},
    ),
    Parity(
        "objective/kl-uncorrected",
        "Without bias correction, the KL term is not weighted by the ratio.",
        KL.but(use_bias_correction_kl=False),
        {"bias correction": KL, "no KL": KL.but(beta=0.0)},
    ),
    Parity(
        "objective/lora-kl",
        "With LoRA only the adapter moves, and the reference policy is the adapter as it arrived.",
        KL.but(model=LORA),
        {"no KL": KL.but(model=LORA, beta=0.0)},
    ),
    Parity(
        "objective/clip",
        "A reused rollout is clipped against the policy that sampled it.",
        REUSED,
        {"no clipping": REUSED.but(epsilon=100.0), "no lower clip": REUSED.but(epsilon=100.0, epsilon_high=0.2)},
    ),
    Parity(
        "objective/clip-higher",
        "epsilon_high moves the upper clip alone.",
        REUSED.but(epsilon_high=0.6),
        {"one range": REUSED, "swapped": REUSED.but(epsilon=0.6, epsilon_high=0.2)},
    ),
    Parity(
        "objective/kl-reused",
        "On a reused rollout, bias correction changes the value of the KL term as well as its gradient.",
        REUSED.but(beta=0.5, max_steps=2, use_bias_correction_kl=False),
        {"bias correction": REUSED.but(beta=0.5, max_steps=2)},
    ),
    Parity(
        "objective/small-gradient",
        "A gradient within max_grad_norm is left as it is.",
        BASE.but(max_grad_norm=10.0),
        {"clipped": BASE.but(max_grad_norm=1.0)},
    ),
    Parity(
        "objective/rollout-over-two-steps",
        "The second half of a rollout is off-policy by the time it is trained on.",
        BASE.but(steps_per_generation=2, max_steps=4),
        {"fresh rollouts": BASE.but(max_steps=4)},
    ),
    Parity(
        "objective/two-rollouts-in-a-step",
        "An update that takes two rollouts averages them.",
        BASE.but(steps_per_generation=1, gradient_accumulation_steps=2, max_steps=2),
        {"one normaliser": BASE.but(gradient_accumulation_steps=2, max_steps=2)},
    ),
    Parity(
        "objective/gradient-clipping",
        "The summed gradient is clipped once, by its global norm.",
        BASE.but(max_grad_norm=0.5, gradient_accumulation_steps=2, learning_rate=1.0),
        {"no clipping": BASE.but(gradient_accumulation_steps=2, learning_rate=1.0)},
        metrics=("grad_norm",),
    ),
    Parity(
        "objective/schedule",
        "Each step takes its own learning rate.",
        BASE.but(lr_scheduler_type="cosine", warmup_steps=1, max_steps=4),
        {"linear": BASE.but(lr_scheduler_type="linear", warmup_steps=1, max_steps=4)},
    ),
    Parity(
        "objective/adamw",
        "AdamW keeps its moments, corrects their bias, and decays only matrices.",
        ADAM.but(weight_decay=0.1),
        {"no decay": ADAM, "another beta2": ADAM.but(weight_decay=0.1, adam_beta2=0.5)},
    ),
    Parity(
        "objective/bf16",
        "In bf16, several steps with KL stay as close to fp64 as the reference's own do.",
        KL.but(bf16=True, learning_rate=0.05),
        {"double step": KL.but(learning_rate=0.1), "per completion": KL.but(learning_rate=0.05, loss_type="grpo")},
    ),
    Parity(
        "objective/bf16-small-step",
        "In bf16, a step below the spacing of bf16 weights is not lost.",
        BASE.but(bf16=True, model=LORA, learning_rate=1e-3),
        {"no step": BASE.but(model=LORA, learning_rate=0.0)},
    ),
]
