"""What is logged."""

from .kinds import Parity
from .runs import BASE

RUN = BASE.but(beta=0.5, num_iterations=2, max_steps=2, rewards=("spread", "sometimes"), lr_scheduler_type="linear")

SCENARIOS = [
    Parity(
        "metrics/logged-values",
        "The log holds TRL's metrics, with their meanings.",
        RUN,
        {"no clipping": RUN.but(epsilon=100.0), "no KL": RUN.but(beta=0.0)},
        metrics=(
            *("reward_std", "frac_reward_zero_std", "rewards/spread/mean", "rewards/spread/std"),
            *("rewards/sometimes/mean", "rewards/sometimes/std", "completions/clipped_ratio"),
            *("completions/mean_length", "completions/min_length", "completions/max_length"),
            *("completions/mean_terminated_length", "entropy", "kl", "grad_norm", "learning_rate"),
            *("clip_ratio/low_mean", "clip_ratio/high_mean", "clip_ratio/region_mean"),
        ),
    ),
]
