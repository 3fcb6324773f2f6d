"""The loss types. Each is a surrogate loss for every target of a row, on the device, and a divisor, on the host.

A target is a completion token of a packed row. `Slots` has a value for each, and for the padding after them.
To add one, write its function and put `@loss_type` on it. It may use no value's truth and no data-dependent shape.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..options import NeuronOptions


@dataclass
class Slots:
    """The completion tokens of one row, end to end. Log-probs and log-ratios are 0 where a token does not count."""

    log_probs_T: Tensor
    log_ratio_T: Tensor
    advantages_T: Tensor
    counted_T: Tensor
    owners_T: Tensor  # Which of the row's K completions a target belongs to
    completions: int
    by_sequence: bool
    by_token: dict[str, Tensor] = field(default_factory=dict)
    by_completion: dict[str, Tensor] = field(default_factory=dict)
    correction_T: Tensor | None = None  # For the sampler's mismatch. It multiplies the term, unless the term takes it.

    def take_correction(self) -> Tensor | None:
        correction_T, self.correction_T = self.correction_T, None
        return correction_T

    def completion_sum(self, values_T: Tensor) -> Tensor:
        """At each target, the sum over the tokens that count in its completion. By comparison, so with no scatter."""
        owns_KT = torch.arange(self.completions, device=values_T.device)[:, None] == self.owners_T
        sums_K1 = torch.where(owns_KT & self.counted_T, values_T, 0).sum(1, keepdim=True)
        return torch.where(owns_KT, sums_K1, 0).sum(0)

    def completion_mean(self, values_T: Tensor) -> Tensor:
        return self.completion_sum(values_T) / self.completion_sum(torch.ones_like(values_T)).clamp(min=1)

    def ratio(self) -> Tensor:
        return (self.completion_mean(self.log_ratio_T) if self.by_sequence else self.log_ratio_T).exp()

    def log(self, name: str, values_T: Tensor, by_completion: bool) -> None:
        (self.by_completion if by_completion else self.by_token)[name] = values_T.detach().float()


class Counts(NamedTuple):
    """The tokens that count in a completion, and the means for a completion of its micro-batch and of its rollout."""

    own: int
    micro_batch_mean: float
    rollout_mean: float
    most: int


# What the sum over a completion's tokens is divided by, before the mean over completions.
DIVISORS: dict[str, Callable[[Counts], float]] = {
    "own tokens": lambda counts: counts.own,
    "micro-batch tokens": lambda counts: counts.micro_batch_mean,
    "rollout tokens": lambda counts: counts.rollout_mean,
    "most tokens": lambda counts: counts.most,
    "nothing": lambda counts: 1,
}

Numbers = Mapping[str, Tensor]
Term = Callable[[Slots, Numbers], Tensor]


class LossType(NamedTuple):
    term: Term
    divisor: str
    options: tuple[str, ...] = ()  # Fields of the config that reach the term as tensors, so that they never recompile
    whole_completions: bool = False  # The term is one loss for a completion, taken once even if no token counts.


LOSS_TYPES: dict[str, LossType] = {}


def loss_type(name: str, divisor: str, options: tuple[str, ...] = ()) -> Callable[[Term], Term]:
    if divisor not in DIVISORS:
        raise ValueError(f"The divisor of {name!r} must be one of {', '.join(map(repr, DIVISORS))}.")

    def register(term: Term) -> Term:
        LOSS_TYPES[name] = LossType(term, divisor, options)
        return term

    return register


def loss_of(config: NeuronOptions) -> LossType:
    return RLOO if config.algorithm == "rloo" else LOSS_TYPES[config.loss_type]


def token_weights(counts: list[int], micro_batch_size: int, config: NeuronOptions) -> list[float]:
    """The weight in a rollout's loss of each completion's tokens. With these the device only takes a weighted sum."""
    divisor, rollout_mean = DIVISORS[loss_of(config).divisor], sum(counts) / len(counts)
    weights = []
    for start in range(0, len(counts), micro_batch_size):
        micro_batch = counts[start : start + micro_batch_size]
        mean = sum(micro_batch) / len(micro_batch)
        found = [Counts(count, mean, rollout_mean, config.max_completion_length) for count in micro_batch]
        weights += [1 / (len(counts) * (divisor(each) or 1)) for each in found]
    return weights


def clip(ratio_T: Tensor, slots: Slots, numbers: Numbers, by_completion: bool) -> Tensor:
    """PPO's clipped surrogate, with `delta` as an upper bound on the ratio."""
    lowest, highest, delta = 1 - numbers["epsilon"], 1 + numbers["epsilon_high"], numbers["delta"]
    negative_T = slots.advantages_T < 0
    ceiling_T = torch.where(negative_T, torch.maximum(highest, delta), torch.minimum(highest, delta))
    capped_T = torch.minimum(ratio_T, delta)
    slots.log("clip_ratio/low_mean", (capped_T < lowest) & negative_T, by_completion)
    slots.log("clip_ratio/high_mean", (capped_T > highest) & (slots.advantages_T > 0), by_completion)
    bounded_T = torch.where(
        (ratio_T < lowest) & negative_T, lowest, torch.where(ratio_T > ceiling_T, ceiling_T, ratio_T)
    )
    return -bounded_T * slots.advantages_T


@loss_type("grpo", "own tokens")
@loss_type("dapo", "rollout tokens")
@loss_type("bnpo", "micro-batch tokens")
@loss_type("dr_grpo", "most tokens")
@loss_type("luspo", "nothing")
def clipped(slots: Slots, numbers: Numbers) -> Tensor:
    return clip(slots.ratio(), slots, numbers, slots.by_sequence)


@loss_type("cispo", "rollout tokens")
def cispo(slots: Slots, numbers: Numbers) -> Tensor:
    ratio_T, cap = slots.ratio().detach(), numbers["epsilon_high"]
    slots.log("cispo_clip_ratio", (ratio_T > cap) & (slots.advantages_T > 0), slots.by_sequence)
    return -torch.minimum(ratio_T, cap) * slots.advantages_T * slots.log_probs_T


@loss_type("sapo", "own tokens", ("sapo_temperature_pos", "sapo_temperature_neg"))
def sapo(slots: Slots, numbers: Numbers) -> Tensor:
    steepness_T = torch.where(slots.advantages_T > 0, numbers["sapo_temperature_pos"], numbers["sapo_temperature_neg"])
    return -slots.advantages_T * ((slots.ratio() - 1) * steepness_T).sigmoid() * 4 / steepness_T


@loss_type("vespo", "rollout tokens", ("vespo_k_pos", "vespo_k_neg", "vespo_lambda_pos", "vespo_lambda_neg"))
def vespo(slots: Slots, numbers: Numbers) -> Tensor:
    negative_T = slots.advantages_T < 0
    power_T = torch.where(negative_T, numbers["vespo_k_neg"], numbers["vespo_k_pos"])
    decay_T = torch.where(negative_T, numbers["vespo_lambda_neg"], numbers["vespo_lambda_pos"]).clamp(min=1e-4)
    log_ratio_T, log_probs_T = slots.log_ratio_T.detach().clamp(-20, 20), slots.log_probs_T
    if (correction_T := slots.take_correction()) is not None:
        log_ratio_T = torch.where(correction_T > 0, log_ratio_T + correction_T.log().clamp(math.log(1e-8), 20), 0)
        log_probs_T = torch.where(correction_T > 0, log_probs_T, 0)
    sequence_log_ratio_T = slots.completion_sum(log_ratio_T).clamp(math.log(1e-8), 20)
    weight_T = (power_T * sequence_log_ratio_T - decay_T * sequence_log_ratio_T.expm1()).exp()
    slots.log("vespo/phi_seq_mean", weight_T, by_completion=True)
    return -weight_T * slots.advantages_T * log_probs_T


def rloo(slots: Slots, numbers: Numbers) -> Tensor:
    return clip(slots.completion_sum(slots.log_ratio_T).exp(), slots, numbers, by_completion=True)


RLOO = LossType(rloo, "nothing", whole_completions=True)
