"""Importance sampling, for a sampler whose log-probs are not quite the trainer's."""

import math
from typing import Any

import torch
from torch import Tensor

from .losses import LossInputs


def sampler_correction(batch: LossInputs, config: Any) -> Tensor | None:
    """Old policy over sampler, for each token or each completion. Outside its range it is truncated, or masked to 0."""
    if batch.sampler_log_probs_BT is None:
        return None
    gap_BT = torch.where(batch.mask_BT, batch.old_log_probs_BT - batch.sampler_log_probs_BT, 0)
    for statistic in ("mean", "max"):
        batch.log(f"sampling/sampling_logp_difference/{statistic}", gap_BT.abs())
    if not getattr(config, "vllm_importance_sampling_correction", False):
        return None

    level, treatment = config.vllm_importance_sampling_mode.split("_")
    raw = (gap_BT if level == "token" else batch.sum_B1(gap_BT)).exp()
    lowest, highest = config.vllm_importance_sampling_clip_min or 0, config.vllm_importance_sampling_clip_max
    truncated = raw.clamp(lowest, highest or math.inf)
    weights = truncated if treatment == "truncate" else torch.where(truncated == raw, raw, 0)

    for statistic in ("min", "mean", "max"):
        batch.log(f"sampling/raw_importance_sampling_ratio/{statistic}", raw)
        batch.log(f"sampling/importance_sampling_ratio/{statistic}", weights)
    batch.log("sampling/frac_modified_importance_sampling_ratio", truncated != raw)
    batch.log("sampling/effective_sample_size", weights)
    return weights
