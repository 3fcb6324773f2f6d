"""The loss and the update: ratios and their bounds, the KL and entropy terms, accumulation and the optimizer."""

from ..kinds import Parity, of_function
from ..recordings import Recording
from ..runs import ADAM, ADAPTIVE, BASE, GENTLE, KL, LORA, REUSED, RLOO, RLOO_KL, RLOO_REUSED, SYNCED, TWICE

# Rounding averages out over steps and tokens.
AVERAGED = BASE.but(bf16=True, gradient_accumulation_steps=2, max_steps=4, learning_rate=0.05)
# The temperature divides the model's rounding away, and leaves a gap to the reference policy below bf16's spacing.
FINE_KL = KL.but(bf16=True, temperature=64.0, beta=16.0, learning_rate=8.0, max_steps=2)

ON_POLICY = {
    "dapo": "The loss is a token-level mean: every token of a rollout counts the same.",
    "grpo": "The loss is a sequence-level mean: every completion counts the same.",
    "dr_grpo": "Tokens are summed, and divided by a constant.",
}
SHORT = BASE.but(loss_type="dr_grpo", recording=Recording(completion_lengths=(5, 1, 3, 2, 4)))
HALVES = BASE.but(per_device_train_batch_size=4, gradient_accumulation_steps=2)
CISPO = TWICE.but(loss_type="cispo")
SAPO = TWICE.but(loss_type="sapo", sapo_temperature_pos=0.7, sapo_temperature_neg=1.6)
VESPO = GENTLE.but(loss_type="vespo", vespo_k_pos=1.5, vespo_lambda_pos=2.5, vespo_k_neg=3.5, vespo_lambda_neg=1.2)
COLD = TWICE.but(
    loss_type="vespo",
    per_device_train_batch_size=32,
    temperature=0.15,
    learning_rate=0.1,
    vespo_k_pos=0.05,
    vespo_k_neg=0.05,
    vespo_lambda_pos=0.0,
    vespo_lambda_neg=0.0,
)
SEQUENCE = TWICE.but(importance_sampling_level="sequence", loss_type="grpo", epsilon=0.5)
LUSPO = SEQUENCE.but(loss_type="luspo", learning_rate=0.04)
CORRECTED = KL.but(use_bias_correction_kl=True)
UNCORRECTED = TWICE.but(beta=0.5, use_bias_correction_kl=False)
FAR = TWICE.but(learning_rate=1.0)
CHOSEN = BASE.but(top_entropy_quantile=0.31)
BONUS = BASE.but(entropy_coef=0.3)
MASKED = TWICE.but(off_policy_mask_threshold=0.3, epsilon=0.9)

# The loss of a micro-batch, which a plain function can be checked on too
LOSSES = of_function(
    "objective",
    Parity(
        "objective/one-step",
        "One on-policy step follows the policy gradient, at its right size.",
        BASE,
        {"half the step": BASE.but(learning_rate=0.125), "another reward": BASE.but(rewards=("brevity",))},
        core=True,
    ),
    *(
        Parity(
            f"objective/{name.replace('_', '-')}",
            claim,
            BASE.but(loss_type=name),
            {f"loss_type={other}": BASE.but(loss_type=other) for other in ON_POLICY if other != name},
            core=True,
        )
        for name, claim in ON_POLICY.items()
    ),
    Parity(
        "objective/dr-grpo-short",
        "Dr. GRPO's constant is max_completion_length, also when no completion is that long.",
        SHORT,
        {"the longest completion's length": SHORT.but(max_completion_length=5)},
    ),
    Parity(
        "objective/bnpo",
        "Every token of a micro-batch counts the same.",
        HALVES.but(loss_type="bnpo"),
        {"one mean over the rollout": HALVES.but(loss_type="dapo"), "loss_type=grpo": HALVES.but(loss_type="grpo")},
    ),
    Parity(
        "objective/cispo",
        "CISPO caps a token's weight at epsilon_high, and keeps its gradient.",
        CISPO.but(epsilon_high=1.5),
        {"a cap of 1 + epsilon_high": CISPO.but(epsilon_high=2.5), "clipping": TWICE.but(epsilon_high=0.5)},
    ),
    Parity(
        "objective/cispo-default-cap",
        "Without epsilon_high, CISPO's cap is 5, and not epsilon.",
        CISPO,
        {"a cap of epsilon": CISPO.but(epsilon_high=0.2), "no cap": CISPO.but(epsilon_high=1e6)},
    ),
    Parity(
        "objective/sapo",
        "SAPO gates the ratio with a sigmoid, at a temperature for each sign of the advantage.",
        SAPO,
        {"swapped temperatures": SAPO.but(sapo_temperature_pos=1.6, sapo_temperature_neg=0.7)},
    ),
    Parity(
        "objective/vespo",
        "VESPO weights a completion by a function of its whole ratio, which has no gradient.",
        VESPO,
        {
            "one k": VESPO.but(vespo_k_neg=1.5),
            "one lambda": VESPO.but(vespo_lambda_pos=1.2),
        },
    ),
    Parity(
        "objective/vespo-far-apart",
        "VESPO bounds each token's log-ratio at 20, the whole ratio at 1e-8, and lambda at 1e-4.",
        COLD,
        {"a larger lambda": COLD.but(vespo_lambda_pos=0.01, vespo_lambda_neg=0.01)},
    ),
    Parity(
        "objective/luspo",
        "LUSPO weights a completion's loss by its length.",
        LUSPO,
        {"loss_type=grpo": LUSPO.but(loss_type="grpo"), "token ratios": LUSPO.but(importance_sampling_level="token")},
    ),
    Parity(
        "objective/clip",
        "On a reused rollout, the surrogate is clipped against the policy that sampled it.",
        REUSED,
        {"no clipping": REUSED.but(epsilon=100.0), "no lower clip": REUSED.but(epsilon=100.0, epsilon_high=0.2)},
    ),
    Parity(
        "objective/clip-higher",
        "epsilon_high moves the upper clip alone.",
        REUSED.but(epsilon_high=0.6),
        {"one range": REUSED, "swapped ranges": REUSED.but(epsilon=0.6, epsilon_high=0.2)},
    ),
    Parity(
        "objective/far-apart",
        "With a negative advantage, a token whose ratio has grown many times over keeps its full gradient.",
        FAR,
        {"a ratio capped at 3": FAR.but(delta=3.0), "no clipping": FAR.but(epsilon=1e6)},
    ),
    Parity(
        "objective/delta",
        "delta bounds the ratio where the advantage is negative.",
        FAR.but(delta=1.4),
        {"no delta": FAR},
    ),
    Parity(
        "objective/sequence-ratio",
        "A sequence-level ratio is the geometric mean over a completion, and is clipped as one.",
        SEQUENCE,
        {"token ratios": SEQUENCE.but(importance_sampling_level="token"), "no clipping": SEQUENCE.but(epsilon=100.0)},
    ),
    Parity(
        "objective/sequence-ratio-dapo",
        "With sequence-level ratios, a token mean still weights a completion by its length.",
        SEQUENCE.but(loss_type="dapo"),
        {"loss_type=grpo": SEQUENCE},
    ),
    *(
        Parity(
            f"objective/sequence-ratio-{name}",
            f"{name.upper()} takes a sequence-level ratio too.",
            run.but(importance_sampling_level="sequence"),
            {"token ratios": run},
        )
        for name, run in {"cispo": CISPO.but(epsilon_high=1.5), "sapo": SAPO}.items()
    ),
    Parity(
        "objective/sequence-ratio-kl",
        "With sequence-level ratios, the KL term is still corrected by each token's ratio.",
        CORRECTED.but(importance_sampling_level="sequence", max_steps=2),
        {"no bias correction": KL.but(importance_sampling_level="sequence", max_steps=2, use_bias_correction_kl=False)},
    ),
    Parity(
        "objective/kl",
        "The KL term pulls towards the initial model, and is weighted by the ratio.",
        CORRECTED,
        {"no KL": CORRECTED.but(beta=0.0), "no bias correction": KL.but(use_bias_correction_kl=False)},
    ),
    Parity(
        "objective/kl-uncorrected",
        "Without bias correction, the KL term is not weighted by the ratio.",
        KL.but(use_bias_correction_kl=False),
        {"bias correction": CORRECTED, "no KL": KL.but(beta=0.0)},
    ),
    Parity(
        "objective/kl-reused",
        "On a reused rollout, bias correction changes the value of the KL term as well as its gradient.",
        UNCORRECTED,
        {"bias correction": UNCORRECTED.but(use_bias_correction_kl=True)},
    ),
    Parity(
        "objective/kl-far-apart",
        "The KL estimate is not clamped, however far the policy has gone.",
        UNCORRECTED.but(learning_rate=0.5, beta=0.02),
        {"no KL": UNCORRECTED.but(learning_rate=0.5, beta=0.0)},
    ),
    Parity(
        "objective/off-policy-mask",
        "A completion that has become unlikely leaves the policy loss only if its advantage is negative.",
        MASKED,
        {"no mask": TWICE.but(epsilon=0.9), "a threshold of 0": MASKED.but(off_policy_mask_threshold=0.0)},
    ),
    Parity(
        "objective/off-policy-mask-kl",
        "A completion that the off-policy mask drops keeps its KL term.",
        MASKED.but(beta=0.1),
        {"no mask": TWICE.but(epsilon=0.9, beta=0.1), "no KL": MASKED},
    ),
    Parity(
        "objective/entropy-quantile",
        "Only the tokens of highest entropy have a policy loss, and the normaliser still counts them all.",
        CHOSEN,
        {"every token": BASE, "the opposite quantile": BASE.but(top_entropy_quantile=0.69)},
    ),
    Parity(
        "objective/entropy-quantile-kl",
        "The quantile is that of each micro-batch, and a token under it keeps its KL term.",
        HALVES.but(top_entropy_quantile=0.71, beta=0.5, max_steps=2),
        {
            "one quantile": BASE.but(top_entropy_quantile=0.71, beta=0.5, max_steps=2),
            "no KL": HALVES.but(top_entropy_quantile=0.71, max_steps=2),
        },
    ),
    Parity(
        "objective/entropy-bonus",
        "The bonus is the mean entropy of a micro-batch's tokens at the sampling temperature, whatever the loss type.",
        HALVES.but(entropy_coef=0.3, loss_type="dr_grpo", temperature=0.8),
        {
            "no bonus": HALVES.but(loss_type="dr_grpo", temperature=0.8),
            "one mean": BONUS.but(loss_type="dr_grpo", temperature=0.8),
        },
    ),
    Parity(
        "objective/entropy-bonus-quantile",
        "With a quantile, the bonus is a mean over the chosen tokens alone.",
        BONUS.but(top_entropy_quantile=0.31),
        {"no bonus": CHOSEN, "every token": BONUS},
    ),
)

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

# From losses to updates: which rollouts make a step, the reference policy, and the optimizer
UPDATES = [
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
            {
                "twice the step": ACCUMULATED.but(loss_type=name, learning_rate=0.5),
                "the first rollout alone": ACCUMULATED.but(loss_type=name, gradient_accumulation_steps=2),
            },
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
    Parity(
        "objective/bf16-scale",
        "In bf16, an accumulated update has the right size, to about 1%.",
        AVERAGED,
        {"a step 4% longer": AVERAGED.but(learning_rate=0.052)},
    ),
    Parity(
        "objective/bf16-scale-lora",
        "So has an adapter's.",
        AVERAGED.but(model=LORA),
        {"a step 4% longer": AVERAGED.but(model=LORA, learning_rate=0.052)},
    ),
    Parity(
        "objective/bf16-log-probs",
        "In bf16, log-probs are worked out and kept in fp32.",
        FINE_KL,
        {"no KL": FINE_KL.but(beta=0.0)},
    ),
]

# A leave-one-out baseline, one ratio for a whole completion, and the KL penalty in the reward
LEAVE_ONE_OUT = [
    Parity(
        "objective/rloo",
        "The baseline is the mean of the others in the group, and a completion's log-probs are summed.",
        RLOO.but(per_device_train_batch_size=2, gradient_accumulation_steps=4),
        {"the whole group's mean": BASE.but(loss_type="luspo", scale_rewards="none", learning_rate=0.05)},
        core=True,
    ),
    Parity(
        "objective/rloo-clip",
        "The ratio is that of the whole completion, and is clipped as one.",
        RLOO_REUSED,
        {
            "no clipping": RLOO_REUSED.but(epsilon=100.0),
            "no lower clip": RLOO_REUSED.but(epsilon=100.0, epsilon_high=0.4),
        },
    ),
    Parity(
        "objective/rloo-kl",
        "A completion's log-ratio to the reference policy comes off its reward, and has no gradient.",
        RLOO_KL,
        {"no KL": RLOO_KL.but(beta=0.0)},
    ),
]

SCENARIOS = [*LOSSES, *UPDATES, *LEAVE_ONE_OUT]
