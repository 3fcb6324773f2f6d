"""Truncated and masked importance sampling, for a sampler whose log-probs are not the trainer's. No server is used."""

from .kinds import Parity, Run
from .recordings import Recording
from .runs import BASE, GENTLE

APART = Recording(sampler_gap=0.6)
RANGE = {"vllm_importance_sampling_clip_min": 0.7, "vllm_importance_sampling_clip_max": 1.4}
RUN = BASE.but(recording=APART, **RANGE)
MODES = {
    "token_truncate": "Each token is weighted by its ratio to the sampler, which is held within a range.",
    "token_mask": "A token whose ratio to the sampler is out of range is dropped, and the others are weighted.",
    "sequence_truncate": "Each completion is weighted by its ratio to the sampler, which is held within a range.",
    "sequence_mask": "A completion whose ratio to the sampler is out of range is dropped, and the others are weighted.",
}
METRICS = (
    *(f"sampling/sampling_logp_difference/{statistic}" for statistic in ("mean", "max")),
    *(f"sampling/importance_sampling_ratio/{statistic}" for statistic in ("min", "mean", "max")),
    "sampling/frac_modified_importance_sampling_ratio",
)


def in_mode(mode: str, run: Run = RUN) -> Run:
    return run.but(vllm_importance_sampling_mode=mode)


def uncorrected(run: Run) -> dict[str, Run]:
    return {"no correction": run.but(vllm_importance_sampling_correction=False)}


# Gentle, or one token's ratio of 18 makes most of the gradient, and its rounding alone can pass the bound.
REUSED = in_mode("token_truncate", GENTLE.but(recording=APART, beta=0.5, **RANGE))
VESPO = in_mode("token_mask", GENTLE.but(recording=Recording(sampler_gap=0.4), loss_type="vespo", **RANGE))
OFF_POLICY = BASE.but(
    recording=APART,
    per_device_train_batch_size=16,
    off_policy_mask_threshold=0.02,
    vllm_importance_sampling_correction=False,
)

SCENARIOS = [
    *(
        Parity(
            f"sync/correction-{mode.replace('_', '-')}",
            claim,
            in_mode(mode),
            {f"the mode {other}": in_mode(other) for other in MODES if other != mode}
            | {"no lower limit": in_mode(mode).but(vllm_importance_sampling_clip_min=None)}
            | {"no upper limit": in_mode(mode).but(vllm_importance_sampling_clip_max=None)},
            metrics=METRICS,
        )
        for mode, claim in MODES.items()
    ),
    Parity(
        "sync/correction-reused",
        "The correction is that of the policy which began the rollout, and leaves the KL term alone.",
        REUSED,
        uncorrected(REUSED),
    ),
    Parity(
        "sync/correction-vespo",
        "VESPO takes the correction into a completion's weight, and not a second time.",
        VESPO,
        uncorrected(VESPO),
    ),
    Parity(
        "sync/correction-off-policy-mask",
        "The off-policy mask measures from the sampler, also where nothing is corrected.",
        OFF_POLICY,
        {"no mask": OFF_POLICY.but(off_policy_mask_threshold=None)},
    ),
]
