"""From rewards to advantages."""

import torch
from torch import Tensor

STD_EPSILON = 1e-4


def total_reward(rewards_BF: Tensor, weights_F: Tensor) -> Tensor:
    """The weighted sum of the rewards. NaN marks a reward that does not apply, and stays NaN if none does."""
    unscored_B = rewards_BF.isnan().all(dim=1)
    return (rewards_BF * weights_F).nansum(dim=1).masked_fill(unscored_B, torch.nan)


def sample_std(values: Tensor) -> Tensor:
    """The n-1 standard deviation along the last axis, without the NaNs. Fewer than two values give 0."""
    deviations = values - values.nanmean(dim=-1, keepdim=True)
    count = (~values.isnan()).sum(dim=-1, keepdim=True)
    return (deviations.square().nansum(dim=-1, keepdim=True) / (count - 1).clamp(min=1)).sqrt()


def group_advantages(rewards_PG: Tensor, scale: str) -> Tensor:
    """A = (r - mean of its group) / (std + 1e-4). An unscored completion gets 0 and is left out of both.

    "group": the group's std (DeepSeekMath, arXiv:2402.03300).
    "batch": the whole rollout's (Lite PPO, arXiv:2508.08221).
    "none": no division (Dr. GRPO, arXiv:2503.20783).
    """
    advantages_PG = rewards_PG - rewards_PG.nanmean(dim=1, keepdim=True)
    if scale == "group":
        advantages_PG = advantages_PG / (sample_std(rewards_PG) + STD_EPSILON)
    elif scale == "batch":
        advantages_PG = advantages_PG / (sample_std(rewards_PG.flatten()) + STD_EPSILON)
    return advantages_PG.nan_to_num(nan=0.0)
