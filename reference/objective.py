"""The objective of one micro-batch: a loss type, and the terms around it."""

import math

import torch
from torch import Tensor

from .config import Config, RLOOConfig
from .losses import LOSS_TYPES, LossInputs, clip

# Estimates of KL(policy || reference) from d = log(reference / policy). k3 is DeepSeekMath's (arXiv:2402.03300).
KL_ESTIMATORS = {"k3": lambda d: d.exp() - d - 1, "k2": lambda d: d.square() / 2, "k1": torch.neg, "abs": torch.abs}


def grpo_loss(batch: LossInputs, config: Config) -> Tensor:
    term, average = LOSS_TYPES[config.loss_type]
    chosen_BT = high_entropy_tokens(batch, config.top_entropy_quantile)
    losses_BT = term(batch, config) * chosen_BT
    if batch.correction is not None and config.loss_type != "vespo":
        losses_BT = losses_BT * batch.correction
    if config.off_policy_mask_threshold is not None:
        losses_BT = losses_BT * near_policy(batch, config.off_policy_mask_threshold)
    if config.beta:
        losses_BT = losses_BT + config.beta * kl_term(batch, config)
    loss = average(losses_BT, batch, config)
    return loss - entropy_bonus(batch, chosen_BT) if batch.entropy_coef else loss


def rloo_loss(batch: LossInputs, config: RLOOConfig) -> Tensor:
    return clip(batch.sum_B1(batch.log_ratio_BT).exp(), batch, config).mean()


def kl_term(batch: LossInputs, config: Config) -> Tensor:
    gap_BT = torch.where(batch.mask_BT, batch.ref_log_probs_BT - batch.log_probs_BT, 0)
    after, before = (config.kl_clamp, None) if config.kl_clamp_after_ratio else (None, config.kl_clamp)
    kl_BT = clamped(KL_ESTIMATORS[config.kl_estimator](clamped(gap_BT, config.kl_log_ratio_clamp)), before)
    if config.use_bias_correction_kl:
        # Each token came from the old policy, so this ratio is never a completion's (DeepSeek-V3.2, arXiv:2512.02556).
        kl_BT = kl_BT * batch.log_ratio_BT.exp()
    return clamped(kl_BT, after)


def clamped(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else values.clamp(-limit, limit)


def high_entropy_tokens(batch: LossInputs, fraction: float) -> Tensor:
    """The `fraction` of the micro-batch's tokens at which the policy is least sure (arXiv:2506.01939)."""
    if fraction == 1 or not batch.mask_BT.any():
        return batch.mask_BT
    return batch.mask_BT & (batch.entropy_BT >= batch.entropy_BT[batch.mask_BT].quantile(1 - fraction))


def entropy_bonus(batch: LossInputs, chosen_BT: Tensor) -> Tensor:
    return batch.entropy_coef * batch.entropy_BT[chosen_BT].sum() / chosen_BT.sum().clamp(min=1)


def near_policy(batch: LossInputs, threshold: float) -> Tensor:
    """False for a bad completion that the policy has left far behind already (DeepSeek-V3.2, arXiv:2512.02556)."""
    sampled_BT = batch.old_log_probs_BT if batch.sampler_log_probs_BT is None else batch.sampler_log_probs_BT
    return (batch.advantages_B1 >= 0) | (batch.mean_B1(sampled_BT - batch.log_probs_BT) <= threshold)


def sampler_correction(batch: LossInputs, config: Config) -> Tensor | None:
    """Truncated or masked importance sampling, for a sampler whose log-probs are not quite the trainer's."""
    if batch.sampler_log_probs_BT is None or not config.vllm_importance_sampling_correction:
        return None
    raw, truncated = sampler_ratios(batch, batch.old_log_probs_BT - batch.sampler_log_probs_BT, config)
    return torch.where(truncated == raw, raw, 0) if config.vllm_importance_sampling_mode.endswith("mask") else truncated


def sampler_ratios(batch: LossInputs, gap_BT: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """Old policy over sampler, for each token or each completion: as it is, and clamped to its range."""
    by_token = config.vllm_importance_sampling_mode.startswith("token")
    raw = (torch.where(batch.mask_BT, gap_BT, 0) if by_token else batch.sum_B1(gap_BT)).exp()
    lowest, highest = config.vllm_importance_sampling_clip_min or 0, config.vllm_importance_sampling_clip_max
    return raw, raw.clamp(lowest, highest or math.inf)


def adapted_entropy_coef(coef: float, entropy: float, config: Config) -> tuple[float, float]:
    """Raise the coefficient while the entropy is at or under its target (Skywork-OR1, arXiv:2505.22312).

    Gives the new coefficient, and what the next step applies: nothing while the entropy is above the target.
    """
    if entropy <= config.entropy_target:
        coef = min(coef + config.entropy_coef_delta, config.entropy_coef_max)
        return coef, coef
    return max(coef - config.entropy_coef_delta, config.entropy_coef_min), 0.0
