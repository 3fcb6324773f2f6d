"""Completions with no advantage, as in a group of equal rewards. They are scored for the log, with no backward pass."""

from functools import cache

import torch

from ..algorithm.objective import LossInputs, LossSpec, loss_scalars, loss_spec, token_values
from ..options import NeuronOptions

STEPS_THAT_REPAY_A_GRAPH = 20  # On a traced back end, scoring is one more to compile.


def needs_advantage(config: NeuronOptions) -> bool:
    """Whether the loss has no gradient without one. A KL term, an entropy bonus or a fork's loss type may."""
    spec = loss_spec(config)
    numbers = loss_scalars(config, 1, True, 0)
    return not (config.beta or spec.entropy_bonus) and vanishes(spec, tuple(numbers.values()))


@cache
def vanishes(spec: LossSpec, scalars: tuple[float, ...]) -> bool:
    """Tried on three completions of one token, with ratios under, at and over 1."""
    log_probs_T, old_T, ones_T = torch.full((3,), -2.0, requires_grad=True), torch.tensor([-1.0, -2, -3]), torch.ones(3)
    inputs = LossInputs(0 * ones_T, ones_T, ones_T, ones_T, 0 * ones_T, torch.arange(3.0), old_T)
    numbers = dict(zip(spec.scalar_names, torch.tensor(scalars, dtype=torch.float32).unbind(), strict=True))
    with torch.enable_grad():
        loss = token_values(log_probs_T, ones_T, old_T, old_T, inputs, 3, spec, numbers).loss.sum()
        return not torch.autograd.grad(loss, log_probs_T)[0].any()
