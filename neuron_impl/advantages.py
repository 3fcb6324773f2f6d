"""From rewards to the weight of each token, on the host in fp64. Axes: P prompts, G samples, B = P x G, F functions."""

from typing import NamedTuple

import torch
from torch import Tensor

from .ops import masked_mean, masked_std, masked_sum

STD_EPSILON = 1e-4


class Scores(NamedTuple):
    totals_PG: Tensor
    scored_PG: Tensor  # False where every function returned None


def combine_rewards(rewards_BF: Tensor, weights_F: Tensor, group_size: int) -> Scores:
    given_BF = ~rewards_BF.isnan()
    totals_B = masked_sum(rewards_BF * weights_F, given_BF)
    return Scores(totals_B.view(-1, group_size), given_BF.any(-1).view(-1, group_size))


def advantages_of(scores: Scores, scale: str) -> Tensor:
    totals_PG, scored_PG = scores
    centred_PG = totals_PG - masked_mean(totals_PG, scored_PG)[:, None]
    divisors = {
        "group": masked_std(totals_PG, scored_PG)[:, None] + STD_EPSILON,
        "batch": masked_std(totals_PG.flatten(), scored_PG.flatten()) + STD_EPSILON,
        "none": torch.ones(()),
    }
    return torch.where(scored_PG, centred_PG / divisors[scale], 0).flatten()


def token_weights(counts: list[int], loss_type: str, max_completion_length: int) -> list[float]:
    """The weight in a rollout's loss of each completion's tokens, given how many of them count.

    Every normaliser is known here, so the device only ever takes a weighted sum.
    """
    if loss_type == "grpo":
        return [1 / (len(counts) * max(count, 1)) for count in counts]
    divisor = {"dapo": max(sum(counts), 1), "dr_grpo": len(counts) * max_completion_length}[loss_type]
    return [1 / divisor] * len(counts)
