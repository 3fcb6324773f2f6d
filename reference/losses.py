"""The loss types. Each is a surrogate loss for every token, and a way to average those over a micro-batch.

All are pure functions. To add one, write it and put `@loss_type` on it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .config import BaseConfig, Config


@dataclass
class LossInputs:
    """One micro-batch. Outside the mask, a tensor may hold anything finite."""

    log_probs_BT: Tensor
    entropy_BT: Tensor  # These two have gradients.
    old_log_probs_BT: Tensor
    ref_log_probs_BT: Tensor
    advantages_B: Tensor
    mask_BT: Tensor
    mean_tokens: float  # The tokens that count in the rollout, over its number of micro-batches
    entropy_coef: float = 0.0  # As it stands at this step
    logged: dict[str, Tensor] = field(default_factory=dict)  # Filled by `metrics.py`
    sampler_log_probs_BT: Tensor | None = None  # From a sampler that gives its own, with its filters taken out
    correction: Tensor | None = None  # The weight of each token, or a column of them, for the sampler's mismatch
    token_advantages_BT: Tensor | None = None
    kept_fraction: float = 1.0  # Of the rollout's completions, if a selection has removed the others

    @property
    def advantages_B1(self) -> Tensor:
        """Or those of the tokens, if there are any: a loss broadcasts either."""
        return self.advantages_B[:, None] if self.token_advantages_BT is None else self.token_advantages_BT

    @property
    def log_ratio_BT(self) -> Tensor:
        # Mask before any exp(): a masked position may overflow, and infinity times 0 is NaN.
        return torch.where(self.mask_BT, self.log_probs_BT - self.old_log_probs_BT, 0)

    def sum_B1(self, values_BT: Tensor) -> Tensor:
        return torch.where(self.mask_BT, values_BT, 0).sum(dim=1, keepdim=True)

    def mean_B1(self, values_BT: Tensor) -> Tensor:
        return self.sum_B1(values_BT) / self.mask_BT.sum(dim=1, keepdim=True).clamp(min=1)

    def log(self, name: str, values: Tensor) -> None:
        """Log a value for each token, or a column with one for each completion."""
        self.logged[name] = (values[self.mask_BT] if values.shape == self.mask_BT.shape else values.flatten()).detach()


Term = Callable[[LossInputs, Config], Tensor]
Average = Callable[[Tensor, LossInputs, Config], Tensor]
LOSS_TYPES: dict[str, tuple[Term, Average]] = {}


def loss_type(name: str, average: Average) -> Callable[[Term], Term]:
    def register(term: Term) -> Term:
        LOSS_TYPES[name] = term, average
        return term

    return register


def completions_in(batch: LossInputs, config: Config) -> float:
    if batch.kept_fraction < 1 and config.empty_in_mean:
        return len(batch.mask_BT) * batch.kept_fraction  # An even share, so that the cut does not change the update
    return len(batch.mask_BT) if config.empty_in_mean else max(int(batch.mask_BT.any(dim=1).sum()), 1)


def by_completion(losses_BT: Tensor, batch: LossInputs, config: Config) -> Tensor:
    """Every completion counts the same (DeepSeekMath, arXiv:2402.03300)."""
    return batch.mean_B1(losses_BT).sum() / completions_in(batch, config)


def by_rollout_token(losses_BT: Tensor, batch: LossInputs, config: Config) -> Tensor:
    """Every token of the rollout counts the same, however it is cut into micro-batches (DAPO, arXiv:2503.14476)."""
    return batch.sum_B1(losses_BT).sum() / batch.mean_tokens


def by_micro_batch_token(losses_BT: Tensor, batch: LossInputs, config: Config) -> Tensor:
    """Every token of this micro-batch counts the same, so the cut changes the update."""
    return batch.sum_B1(losses_BT).sum() / batch.mask_BT.sum().clamp(min=1)


def by_completion_sum(losses_BT: Tensor, batch: LossInputs, config: Config) -> Tensor:
    """A completion counts in proportion to its length (LUSPO, arXiv:2602.05261)."""
    return batch.sum_B1(losses_BT).sum() / completions_in(batch, config)


def by_constant(losses_BT: Tensor, batch: LossInputs, config: Config) -> Tensor:
    """As if every completion had the full length (Dr. GRPO, arXiv:2503.20783)."""
    return by_completion_sum(losses_BT, batch, config) / config.max_completion_length


def importance_ratio(batch: LossInputs, config: Config) -> Tensor:
    """Policy over old policy for each token, or its geometric mean over a completion (GSPO, arXiv:2507.18071)."""
    by_token = config.importance_sampling_level == "token"
    return (batch.log_ratio_BT if by_token else batch.mean_B1(batch.log_ratio_BT)).exp()


def clip_range(config: BaseConfig) -> tuple[float, float]:
    return 1 - config.epsilon, 1 + (config.epsilon if config.epsilon_high is None else config.epsilon_high)


def clip(ratio: Tensor, batch: LossInputs, config: BaseConfig, delta: float | None = None) -> Tensor:
    """-min(r A, clip(r, 1 - low, 1 + high) A): PPO (arXiv:1707.06347), with DAPO's two ranges (arXiv:2503.14476).

    `delta` also bounds the ratio where the advantage is negative (INTELLECT-2, arXiv:2505.07291).
    """
    capped = ratio if delta is None else ratio.clamp(max=delta)
    return -torch.minimum(capped * batch.advantages_B1, ratio.clamp(*clip_range(config)) * batch.advantages_B1)


@loss_type("grpo", by_completion)
@loss_type("dapo", by_rollout_token)
@loss_type("bnpo", by_micro_batch_token)
@loss_type("dr_grpo", by_constant)
@loss_type("luspo", by_completion_sum)
def clipped(batch: LossInputs, config: Config) -> Tensor:
    return clip(importance_ratio(batch, config), batch, config, config.delta)


@loss_type("cispo", by_rollout_token)
def cispo(batch: LossInputs, config: Config) -> Tensor:
    """Cap the ratio as a weight, so that a capped token keeps its gradient (MiniMax-M1, arXiv:2506.13585)."""
    weight = importance_ratio(batch, config).detach().clamp(max=config.epsilon_high)
    return -weight * batch.advantages_B1 * batch.log_probs_BT


@loss_type("sapo", by_completion)
def sapo(batch: LossInputs, config: Config) -> Tensor:
    """A sigmoid with a slope of 1 at r = 1 takes the place of the clip (SAPO, arXiv:2511.20347)."""
    temperature_B1 = by_sign(batch.advantages_B1, config.sapo_temperature_pos, config.sapo_temperature_neg)
    gate = torch.sigmoid(temperature_B1 * (importance_ratio(batch, config) - 1))
    return -4 / temperature_B1 * gate * batch.advantages_B1


@loss_type("vespo", by_rollout_token)
def vespo(batch: LossInputs, config: Config) -> Tensor:
    """Weight a completion by w^k exp(lambda (1 - w)), for its whole ratio w (VESPO, arXiv:2602.10693)."""
    kept_BT = batch.mask_BT if batch.correction is None else batch.correction > 0
    return -vespo_weight(batch, config) * batch.advantages_B1 * batch.log_probs_BT * kept_BT


def vespo_weight(batch: LossInputs, config: Config) -> Tensor:
    log_w_BT = batch.log_ratio_BT.detach().clamp(-20, 20)
    if batch.correction is not None:  # It goes into w, and a token that it masks is left out.
        log_w_BT = (log_w_BT + batch.correction.log().clamp(math.log(1e-8), 20)) * (batch.correction > 0)
    log_w_B1 = batch.sum_B1(log_w_BT).clamp(math.log(1e-8), 20)
    k_B1 = by_sign(batch.advantages_B1, config.vespo_k_pos, config.vespo_k_neg)
    lambda_B1 = by_sign(batch.advantages_B1, config.vespo_lambda_pos, config.vespo_lambda_neg).clamp(min=1e-4)
    return (k_B1 * log_w_B1 + lambda_B1 * (1 - log_w_B1.exp())).exp()


def by_sign(advantages: Tensor, positive: float, negative: float) -> Tensor:
    return torch.full_like(advantages, positive).masked_fill(advantages < 0, negative)
