"""From rewards to advantages, on the host in fp64. Axes: P prompts, G samples, B = P x G, F functions."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..ops import masked_mean, masked_std, masked_sum
from ..options import NeuronOptions

STD_EPSILON = 1e-4


class Scores(NamedTuple):
    totals_PG: Tensor
    scored_PG: Tensor  # False where every function returned None


class Rewards(NamedTuple):
    values_PGF: Tensor  # NaN where a function returned None
    weights_F: Tensor

    def combined(self) -> Scores:
        given_PGF = ~self.values_PGF.isnan()
        return Scores(masked_sum(self.values_PGF * self.weights_F, given_PGF), given_PGF.any(-1))

    def zero_std_groups(self) -> Tensor:
        """For each group, whether its rewards are all equal, so that it has no advantage to learn from."""
        return masked_std(*self.combined()) < 1e-8


def advantages_of(rewards: Rewards, config: NeuronOptions, kl_B: Tensor | None = None) -> Tensor:
    """`kl_B` is each completion's log-ratio to the reference policy, which RLOO takes off its reward."""
    if config.algorithm == "rloo":
        values_PG, valid_PG = leave_one_out(rewards.combined(), config, kl_B)
    elif config.multi_objective_aggregation == "normalize_then_sum":
        values_PG, valid_PG = normalised_then_summed(rewards)
    else:
        values_PG, valid_PG = relative_to_group(rewards.combined(), config.scale_rewards)
    return torch.where(valid_PG, values_PG, 0).flatten()


def relative_to_group(scores: Scores, scale: str) -> Scores:
    totals_PG, scored_PG = scores
    centred_PG = totals_PG - masked_mean(totals_PG, scored_PG)[:, None]
    divisors = {
        "group": masked_std(totals_PG, scored_PG)[:, None] + STD_EPSILON,
        "batch": masked_std(totals_PG.flatten(), scored_PG.flatten()) + STD_EPSILON,
        "none": torch.ones(()),
    }
    return Scores(centred_PG / divisors[scale], scored_PG)


def relative_to_rollout(scores: Scores) -> Scores:
    as_one_group = relative_to_group(Scores(*(each.reshape(1, -1) for each in scores)), "group")
    return Scores(as_one_group.totals_PG.view_as(scores.totals_PG), scores.scored_PG)


def normalised_then_summed(rewards: Rewards) -> Scores:
    each = [relative_to_group(Scores(one_PG, ~one_PG.isnan()), "group") for one_PG in rewards.values_PGF.unbind(-1)]
    return relative_to_rollout(Rewards(torch.stack([one.totals_PG for one in each], -1), rewards.weights_F).combined())


def leave_one_out(scores: Scores, config: NeuronOptions, kl_B: Tensor | None) -> Scores:
    totals_PG, scored_PG = scores
    if config.reward_clip_range:
        totals_PG = totals_PG.clamp(*config.reward_clip_range)
    if kl_B is not None:
        totals_PG = totals_PG - config.beta * kl_B.view_as(totals_PG)
    # A reward less the mean of the other n - 1 is n / (n - 1) times its distance from the mean of all n.
    count_P1 = scored_PG.sum(-1, keepdim=True).double()
    centred_PG = relative_to_group(Scores(totals_PG, scored_PG), "none").totals_PG
    found = Scores(centred_PG * count_P1 / (count_P1 - 1), scored_PG & (count_P1 > 1))
    return relative_to_rollout(found) if config.normalize_advantages else found
