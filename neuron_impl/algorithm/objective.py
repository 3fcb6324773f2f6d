"""The loss of one row. Every number arrives as a tensor, so that only a change of `LossSpec` needs another graph."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..options import NeuronOptions
from .importance_sampling import GAP, correction_mode, correction_weights, ratio_range
from .losses import Numbers, Slots, Term, loss_of


class LossSpec(NamedTuple):
    """What is built into the graph."""

    term: Term
    scalar_names: tuple[str, ...]
    by_sequence: bool
    masks_off_policy: bool
    entropy_bonus: bool
    checkpointing: bool
    offload: bool
    has_sampler_log_probs: bool
    correction: str | None


class LossInputs(NamedTuple):
    """What the host has worked out for each target of a row. The weights are 0 for padding."""

    advantages_T: Tensor
    weights_T: Tensor
    counted_T: Tensor
    chosen_T: Tensor  # 1 where a token's entropy is high enough for it to have a policy loss
    bonus_weights_T: Tensor
    owners_T: Tensor
    sampler_log_probs_T: Tensor


class TokenValues(NamedTuple):
    """What the loss gives for each token. `last_update.values_BT` is one."""

    log_prob: Tensor
    entropy: Tensor
    loss: Tensor
    bonus: Tensor  # What the entropy bonus took off the loss
    by_token: dict[str, Tensor]  # Metrics, under their names
    by_completion: dict[str, Tensor]  # The same at every token of a completion


def loss_scalars(
    config: NeuronOptions, temperature: float, has_old: bool, entropy_coef: float, loss_scale: float = 1
) -> dict[str, float]:
    as_given = ("epsilon", "use_bias_correction_kl", *loss_of(config).options)
    return {name: getattr(config, name) for name in as_given} | {
        "temperature": temperature,
        "epsilon_high": config.epsilon if config.epsilon_high is None else config.epsilon_high,
        "delta": config.delta or math.inf,
        "beta": 0 if config.algorithm == "rloo" else config.beta,  # RLOO's is in the reward.
        "off_policy_mask_threshold": config.off_policy_mask_threshold or 0,
        "entropy_coef": entropy_coef,
        "has_old": has_old,  # False on-policy, where this pass gives the old log-probs
        **ratio_range(config),
        **({"loss_scale": loss_scale} if config.fp16 else {}),
    }


def loss_spec(config: NeuronOptions, has_sampler_log_probs: bool = False) -> LossSpec:
    return LossSpec(
        loss_of(config).term,
        tuple(loss_scalars(config, 1, False, 0)),
        config.importance_sampling_level == "sequence",
        config.off_policy_mask_threshold is not None,
        bool(config.entropy_coef or config.use_adaptive_entropy),
        bool(config.activation_checkpointing),
        config.activation_offloading,
        has_sampler_log_probs,
        correction_mode(config) if has_sampler_log_probs else None,
    )


def token_values(
    log_probs_T: Tensor,
    entropy_T: Tensor,
    old_T: Tensor,
    ref_T: Tensor,
    inputs: LossInputs,
    completions: int,
    spec: LossSpec,
    numbers: Numbers,
) -> TokenValues:
    counted_T = inputs.counted_T > 0
    old_T = torch.where(numbers["has_old"] > 0, old_T, log_probs_T.detach())
    # Masked before exp(), since an overflow in padding would reach the gradient as 0 x infinity.
    masked_T, log_ratio_T = (torch.where(counted_T, values_T, 0) for values_T in (log_probs_T, log_probs_T - old_T))
    slots = Slots(masked_T, log_ratio_T, inputs.advantages_T, counted_T, inputs.owners_T, completions, spec.by_sequence)
    since_sampled_T = log_ratio_T
    if spec.has_sampler_log_probs:
        mismatch_T = torch.where(counted_T, old_T - inputs.sampler_log_probs_T, 0)
        slots.log(GAP, mismatch_T, by_completion=False)
        since_sampled_T = log_ratio_T + mismatch_T
        if spec.correction:
            slots.correction_T = correction_weights(mismatch_T, slots, spec.correction, numbers)
    policy_T = spec.term(slots, numbers) * inputs.chosen_T
    if slots.correction_T is not None:
        policy_T = policy_T * slots.correction_T
    if spec.masks_off_policy:
        far_T = -slots.completion_mean(since_sampled_T) > numbers["off_policy_mask_threshold"]
        policy_T = torch.where(far_T & (inputs.advantages_T < 0), 0, policy_T)

    # The k3 estimator of the KL divergence
    ref_log_ratio_T = torch.where(counted_T & (numbers["beta"] > 0), ref_T - log_probs_T, 0)
    kl_T = (ref_log_ratio_T.expm1() - ref_log_ratio_T) * torch.where(
        numbers["use_bias_correction_kl"] > 0, log_ratio_T.exp(), 1
    )
    slots.log("kl", kl_T, by_completion=False)
    bonus_T = numbers["entropy_coef"] * entropy_T * inputs.bonus_weights_T
    loss_T = (policy_T + numbers["beta"] * kl_T) * inputs.weights_T - bonus_T
    return TokenValues(log_probs_T, entropy_T, loss_T, bonus_T, slots.by_token, slots.by_completion)
