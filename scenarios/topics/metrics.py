"""What is logged."""

from ..kinds import Parity
from ..runs import ADAPTIVE, BASE, GENTLE, RLOO_REUSED, TWICE

RUN = TWICE.but(beta=0.5, rewards=("spread", "brevity"), reward_weights=[0.5, 2.0], lr_scheduler_type="linear")
UNCLIPPED = {"no clipping": RUN.but(epsilon=100.0)}
CLIP_RATIOS = ("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean")
SPLIT = RUN.but(per_device_train_batch_size=2, gradient_accumulation_steps=4)
SEQUENCE = RUN.but(importance_sampling_level="sequence", loss_type="grpo", epsilon=0.5)
FLAT = BASE.but(rewards=("flat_for_some",), scale_rewards="batch")
FLAT_TWICE = TWICE.but(rewards=("flat_for_some",))

SCENARIOS = [
    Parity(
        "metrics/logged-values",
        "The log holds TRL's metrics, with their meanings.",
        RUN,
        UNCLIPPED | {"no KL": RUN.but(beta=0.0)},
        metrics=(
            *("reward", "reward_std", "rewards/spread/mean", "rewards/spread/std", "rewards/brevity/mean"),
            *("completions/clipped_ratio", "completions/mean_length", "completions/min_length"),
            *("completions/max_length", "completions/mean_terminated_length", "completions/max_terminated_length"),
            *("num_tokens", "entropy", "kl", "grad_norm", "learning_rate", *CLIP_RATIOS),
        ),
    ),
    Parity(
        "metrics/unscored",
        "The statistics of a reward leave out the completions that it did not score.",
        BASE.but(rewards=("sometimes",)),
        {"None as zero": BASE.but(rewards=("sometimes_zero",))},
        metrics=("reward", "reward_std", "rewards/sometimes/mean", "rewards/sometimes/std"),
    ),
    Parity(
        "metrics/flat-groups",
        "frac_reward_zero_std is the fraction of groups with equal rewards, however advantages are scaled.",
        FLAT,
        {"the group's spread": FLAT.but(scale_rewards="group")},
        metrics=("frac_reward_zero_std",),
    ),
    Parity(
        "metrics/flat-groups-clip",
        "A token with no advantage is never counted as clipped.",
        FLAT_TWICE,
        {"no clipping": FLAT_TWICE.but(epsilon=100.0)},
        metrics=CLIP_RATIOS,
    ),
    Parity(
        "metrics/micro-batches",
        "A step's metrics cover all of its micro-batches, and its gradient's norm is that before clipping.",
        SPLIT.but(max_grad_norm=1.0),
        {"an unclipped gradient": SPLIT},
        metrics=("entropy", "kl", "grad_norm", *CLIP_RATIOS),
    ),
    Parity(
        "metrics/sequence-ratio",
        "With sequence-level ratios, the clip ratios count completions.",
        SEQUENCE,
        {"no clipping": SEQUENCE.but(epsilon=100.0)},
        metrics=("kl", *CLIP_RATIOS),
    ),
    Parity(
        "metrics/entropy-bonus",
        "With a bonus, the log has the loss without it, and the coefficient as the step left it.",
        ADAPTIVE,
        {"a fixed coefficient": ADAPTIVE.but(use_adaptive_entropy=False)},
        metrics=("policy_loss", "entropy_coef", "entropy"),
    ),
    Parity(
        "metrics/cispo",
        "cispo_clip_ratio is the fraction of tokens that are capped and have a positive advantage.",
        FLAT_TWICE.but(loss_type="cispo", epsilon_high=1.1),
        {"no cap": FLAT_TWICE.but(loss_type="cispo", epsilon_high=1e6)},
        metrics=("cispo_clip_ratio",),
        full_only=True,
    ),
    Parity(
        "metrics/vespo",
        "vespo/phi_seq_mean is the mean weight of a completion.",
        GENTLE.but(loss_type="vespo", rewards=FLAT.rewards, learning_rate=1.0),
        {"clipping": GENTLE.but(rewards=FLAT.rewards, learning_rate=1.0)},
        metrics=("vespo/phi_seq_mean",),
        full_only=True,
    ),
    Parity(
        "metrics/rloo",
        "RLOO logs its reward before the penalty, and clip ratios that count completions.",
        RLOO_REUSED.but(beta=0.2, max_steps=4),
        {"no clipping": RLOO_REUSED.but(beta=0.2, max_steps=4, epsilon=100.0)},
        metrics=("reward", "reward_std", "kl", "entropy", "clip_ratio/low_mean", "clip_ratio/high_mean"),
    ),
]
