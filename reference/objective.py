"""The GRPO objective of one micro-batch. An update takes the mean over its micro-batches."""

from typing import Any

import torch
from torch import Tensor

from .losses import LOSS_TYPES, LossInputs

# Estimates of KL(policy || reference) from d = log(reference / policy). k3 is DeepSeekMath's (arXiv:2402.03300).
KL_ESTIMATORS = {"k3": lambda d: d.exp() - d - 1, "k2": lambda d: d.square() / 2, "k1": torch.neg, "abs": torch.abs}


def grpo_loss(batch: LossInputs, config: Any) -> Tensor:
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

    if config.entropy_coef or config.use_adaptive_entropy:
        batch.logged |= {"policy_loss": loss.detach()[None], "bonus_entropy": batch.entropy_BT[chosen_BT].detach()}
        loss = loss - batch.entropy_coef * batch.entropy_BT[chosen_BT].sum() / chosen_BT.sum().clamp(min=1)
    return loss


def kl_term(batch: LossInputs, config: Any) -> Tensor:
    gap_BT = torch.where(batch.mask_BT, batch.ref_log_probs_BT - batch.log_probs_BT, 0)
    kl_BT = clamped(KL_ESTIMATORS[config.kl_estimator](clamped(gap_BT, config.kl_log_ratio_clamp)), config.kl_clamp)
    if config.use_bias_correction_kl:
        # Each token came from the old policy, so this ratio is never a completion's (DeepSeek-V3.2, arXiv:2512.02556).
        kl_BT = kl_BT * batch.log_ratio_BT.exp()
    batch.log("kl", kl_BT)
    return kl_BT


def clamped(values: Tensor, limit: float | None) -> Tensor:
    return values if limit is None else values.clamp(-limit, limit)


def high_entropy_tokens(batch: LossInputs, share: float) -> Tensor:
    """The `share` of the micro-batch's tokens at which the policy is least sure (arXiv:2506.01939)."""
    if share == 1 or not batch.mask_BT.any():
        return batch.mask_BT
    return batch.mask_BT & (batch.entropy_BT >= batch.entropy_BT[batch.mask_BT].quantile(1 - share))


def near_policy(batch: LossInputs, threshold: float) -> Tensor:
    """False for a bad completion that the policy has left far behind already (DeepSeek-V3.2, arXiv:2512.02556)."""
    drawn_BT = batch.old_log_probs_BT if batch.sampler_log_probs_BT is None else batch.sampler_log_probs_BT
    return (batch.advantages_B1 >= 0) | (batch.mean_B1(drawn_BT - batch.log_probs_BT) <= threshold)


def adapted_entropy_coef(coef: float, entropy: float, config: Any) -> tuple[float, float]:
    """Raise the coefficient while the entropy is at or under its target (Skywork-OR1, arXiv:2505.22312).

    Gives the new coefficient, and what the next step applies: nothing while the entropy is above the target.
    """
    if entropy <= config.entropy_target:
        coef = min(coef + config.entropy_coef_delta, config.entropy_coef_max)
        return coef, coef
    return max(coef - config.entropy_coef_delta, config.entropy_coef_min), 0.0
