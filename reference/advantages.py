"""From rewards to advantages. NaN marks a reward that does not apply, and is left out of every statistic."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .config import Config, Conventions, RLOOConfig


@dataclass
class Groups:
    """What is known of a rollout when its advantages are worked out."""

    rewards_PGF: Tensor
    weights_F: Tensor
    lengths_PG: Tensor  # The tokens that count in the loss
    kl_PG: Tensor  # log(sampling policy / reference policy), summed over those tokens. 0 if beta is.

    @property
    def rewards_PG(self) -> Tensor:
        return total_reward(self.rewards_PGF, self.weights_F)


@dataclass
class TokenGroups(Groups):
    """With its tokens, on the CPU. Outside the mask, a log-prob or an entropy may be anything."""

    tokens_PGT: Tensor  # Padded with -1
    mask_PGT: Tensor  # Before any selection, as the lengths are
    old_log_probs_PGT: Tensor
    ref_log_probs_PGT: Tensor  # The old ones, if beta is 0
    old_entropy_PGT: Callable[[], Tensor]  # The first call costs a forward pass.
    kept_PG: Tensor  # What was selected


def total_reward(rewards_xF: Tensor, weights_F: Tensor) -> Tensor:
    """The weighted sum of the rewards, or NaN if none applies."""
    unscored = rewards_xF.isnan().all(dim=-1)
    return (rewards_xF * weights_F).nansum(dim=-1).masked_fill(unscored, torch.nan)


def centred(values: Tensor, dim: int = -1) -> Tensor:
    return values - values.nanmean(dim=dim, keepdim=True)


def std(values: Tensor, dim: int = -1, correction: int = 1) -> Tensor:
    """Fewer than two values give 0."""
    count = (~values.isnan()).sum(dim=dim, keepdim=True)
    return (centred(values, dim).square().nansum(dim=dim, keepdim=True) / (count - correction).clamp(min=1)).sqrt()


def is_flat(rewards_xG: Tensor) -> Tensor:
    """Whether a group's rewards are all equal, so that it teaches nothing."""
    return std(rewards_xG).squeeze(-1) < 1e-8


def divisor(values: Tensor, config: Conventions, dim: int = -1) -> Tensor:
    spread = std(values, dim, config.std_correction) + config.std_epsilon
    return spread.masked_fill(spread == 0, 1)


def standardized(values_PG: Tensor, config: Conventions) -> Tensor:
    """Over the whole rollout."""
    return (values_PG - values_PG.nanmean()) / divisor(values_PG.flatten(), config)


def grpo_advantages(groups: Groups, config: Config) -> Tensor:
    """A = (r - mean of its group) / (std + 1e-4). An unscored completion gets 0.

    scale_rewards="group": the group's std (DeepSeekMath, arXiv:2402.03300).
    "batch": the whole rollout's (Lite PPO, arXiv:2508.08221).
    "none": no division (Dr. GRPO, arXiv:2503.20783).
    """
    if config.multi_objective_aggregation == "normalize_then_sum":
        # Each reward on its own within a group, and then their sum over the rollout (GDPO, arXiv:2601.05242).
        each_PGF = centred(groups.rewards_PGF, dim=1) / divisor(groups.rewards_PGF, config, dim=1)
        return standardized(total_reward(each_PGF, groups.weights_F), config).nan_to_num(nan=0.0)
    rewards_PG = groups.rewards_PG
    advantages_PG = centred(rewards_PG)
    if config.scale_rewards == "group":
        advantages_PG = advantages_PG / divisor(rewards_PG, config)
    elif config.scale_rewards == "batch":
        advantages_PG = advantages_PG / divisor(rewards_PG.flatten(), config)
    return advantages_PG.nan_to_num(nan=0.0)


def rloo_advantages(groups: Groups, config: RLOOConfig) -> Tensor:
    """A = r - the mean of the others in its group. With no other, or with no reward, a completion gets 0."""
    rewards_PG = groups.rewards_PG
    if config.reward_clip_range:
        rewards_PG = rewards_PG.clamp(*config.reward_clip_range)
    rewards_PG = rewards_PG - config.beta * groups.kl_PG
    others_P1 = (~rewards_PG.isnan()).sum(dim=1, keepdim=True) - 1
    advantages_PG = rewards_PG - (rewards_PG.nansum(dim=1, keepdim=True) - rewards_PG) / others_P1
    if config.normalize_advantages:
        advantages_PG = standardized(advantages_PG, config)
    return advantages_PG.nan_to_num(nan=0.0)
