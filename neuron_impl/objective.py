"""The loss of one row. Every setting arrives as a tensor, so one graph serves them all."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Settings(NamedTuple):
    temperature: Tensor
    lowest_ratio: Tensor
    highest_ratio: Tensor
    beta: Tensor
    bias_correction: Tensor
    has_old: Tensor  # 0 while the weights are still the ones that sampled


class Credit(NamedTuple):
    """For each slot of a row. The weight is 0 for padding and for masked tokens."""

    advantages_T: Tensor
    weights_T: Tensor


class TokenValues(NamedTuple):
    log_prob: Tensor
    entropy: Tensor
    loss: Tensor
    kl: Tensor
    clipped_low: Tensor
    clipped_high: Tensor


def settings_vector(config: Any, has_old: bool) -> Tensor:
    high = config.epsilon if config.epsilon_high is None else config.epsilon_high
    values = [config.temperature, 1 - config.epsilon, 1 + high, config.beta, config.use_bias_correction_kl, has_old]
    return torch.tensor(values, dtype=torch.float32)


def token_values(
    log_probs_T: Tensor, entropy_T: Tensor, old_T: Tensor, ref_T: Tensor, credit: Credit, settings: Settings
) -> TokenValues:
    advantages_T, counted_T = credit.advantages_T, credit.weights_T > 0
    old_T = torch.where(settings.has_old > 0, old_T, log_probs_T.detach())
    # Masked before exp(), since an overflow in padding would reach the gradient as 0 x infinity.
    ratio_T = torch.where(counted_T, log_probs_T - old_T, 0).exp()
    low_T = (ratio_T < settings.lowest_ratio) & (advantages_T < 0)
    high_T = (ratio_T > settings.highest_ratio) & (advantages_T > 0)
    bounded_T = torch.where(low_T, settings.lowest_ratio, torch.where(high_T, settings.highest_ratio, ratio_T))

    gap_T = torch.where(counted_T & (settings.beta > 0), ref_T - log_probs_T, 0)
    kl_T = (gap_T.expm1() - gap_T) * torch.where(settings.bias_correction > 0, ratio_T, 1)
    loss_T = (settings.beta * kl_T - bounded_T * advantages_T) * credit.weights_T
    return TokenValues(log_probs_T, entropy_T, loss_T, kl_T, low_T.float(), high_T.float())
