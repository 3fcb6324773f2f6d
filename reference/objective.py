"""The GRPO objective: a loss for each token, and the share of the update that each token gets."""

import torch
from torch import Tensor

from .settings import GRPOConfig


def token_log_probs(logits_BTV: Tensor, tokens_BT: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Each token's log-prob, and the entropy at its position, at the temperature it was sampled with."""
    log_probs_BTV = (logits_BTV / temperature).log_softmax(dim=-1)
    with torch.no_grad():
        entropy_BT = torch.special.entr(log_probs_BTV.exp()).sum(dim=-1)
    return log_probs_BTV.gather(-1, tokens_BT[..., None]).squeeze(-1), entropy_BT


def clipped_surrogate(ratio_BT: Tensor, advantages_B: Tensor, low: float, high: float) -> Tensor:
    """-min(r A, clip(r, 1 - low, 1 + high) A): PPO (arXiv:1707.06347), with DAPO's two ranges (arXiv:2503.14476)."""
    advantages_B1 = advantages_B[:, None]
    return -torch.minimum(ratio_BT * advantages_B1, ratio_BT.clamp(1 - low, 1 + high) * advantages_B1)


def kl_estimate(log_ref_over_policy_BT: Tensor) -> Tensor:
    """exp(d) - d - 1 estimates KL(policy || reference), and is never negative (DeepSeekMath, arXiv:2402.03300)."""
    return log_ref_over_policy_BT.exp() - log_ref_over_policy_BT - 1


def token_shares(mask_BT: Tensor, loss_type: str, max_completion_length: int) -> Tensor:
    """The weight of each token in the loss of a whole rollout.

    "grpo": every completion counts the same (DeepSeekMath, arXiv:2402.03300).
    "dapo": every token counts the same (DAPO, arXiv:2503.14476).
    "dr_grpo": as "dapo", over a constant (Dr. GRPO, arXiv:2503.20783).

    Shares are fixed before the rollout is cut into micro-batches, so the cut cannot change the update.
    """
    completions = len(mask_BT)
    if loss_type == "grpo":
        return mask_BT / mask_BT.sum(dim=1, keepdim=True).clamp(min=1) / completions
    if loss_type == "dapo":
        return mask_BT / mask_BT.sum().clamp(min=1)
    if loss_type == "dr_grpo":
        return mask_BT / (completions * max_completion_length)
    raise ValueError(f"Unknown loss_type {loss_type!r}.")


def token_losses(
    log_probs_BT: Tensor,
    old_log_probs_BT: Tensor,
    ref_log_probs_BT: Tensor,
    advantages_B: Tensor,
    mask_BT: Tensor,
    config: GRPOConfig,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss of each token, and per-token values for the log."""
    low = config.epsilon
    high = config.epsilon if config.epsilon_high is None else config.epsilon_high
    # Mask before exp(): a padded position may overflow, and infinity times 0 is NaN.
    ratio_BT = torch.where(mask_BT, log_probs_BT - old_log_probs_BT, 0).exp()
    losses_BT = clipped_surrogate(ratio_BT, advantages_B, low, high)

    low_BT = (ratio_BT < 1 - low) & (advantages_B[:, None] < 0)
    high_BT = (ratio_BT > 1 + high) & (advantages_B[:, None] > 0)
    logged = {
        "clip_ratio/low_mean": low_BT,
        "clip_ratio/high_mean": high_BT,
        "clip_ratio/region_mean": low_BT | high_BT,
    }

    if config.beta:
        kl_BT = kl_estimate(torch.where(mask_BT, ref_log_probs_BT - log_probs_BT, 0))
        if config.use_bias_correction_kl:
            # The tokens came from the old policy (DeepSeek-V3.2, arXiv:2512.02556).
            kl_BT = kl_BT * ratio_BT
        losses_BT = losses_BT + config.beta * kl_BT
        logged["kl"] = kl_BT.detach()
    return losses_BT, logged
