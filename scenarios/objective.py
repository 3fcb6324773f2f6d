"""The loss of a micro-batch: its type, its ratios and their bounds, and the KL and entropy terms."""

from .kinds import Parity, of_function
from .recordings import Recording
from .runs import BASE, GENTLE, KL, REUSED, TWICE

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

SCENARIOS = of_function(
    "objective",
    Parity(
        "objective/one-step",
        "One on-policy step follows the policy gradient, at its right size.",
        BASE,
        {"half the step": BASE.but(learning_rate=0.125)},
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
        {"every token": BASE, "the other share": BASE.but(top_entropy_quantile=0.69)},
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
