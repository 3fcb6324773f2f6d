"""A variant with an advantage for each token: its completion's, plus a capped bonus for entropy (arXiv:2506.14758).

The entropies here are those of the policy that sampled, so they stay fixed while a rollout is trained on.

grpo-check examples/token_advantages.py:EntropyShaped
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor

from reference import GRPOTrainer
from reference.advantages import TokenGroups

ALPHA = 0.1  # The weight of the entropy
KAPPA = 2.0  # The bonus is at most |A| over this, so it never changes an advantage's sign.


def entropy_shaped(groups: TokenGroups, advantages_PG: Tensor, options: Any) -> Tensor:
    """What the oracle is given: A + min(alpha H, |A| / kappa), a token at a time."""
    entropy_PGT = groups.old_entropy_PGT()
    shaped_PGT = torch.zeros_like(entropy_PGT)
    for prompt, completion, token in product(*map(range, shaped_PGT.shape)):
        advantage, entropy = advantages_PG[prompt, completion].item(), entropy_PGT[prompt, completion, token].item()
        shaped_PGT[prompt, completion, token] = advantage + min(ALPHA * entropy, abs(advantage) / KAPPA)
    return shaped_PGT


class EntropyShaped(GRPOTrainer):
    conformance = {"token_advantages": entropy_shaped}

    def token_advantages(self, groups: TokenGroups, advantages_PG: Tensor) -> Tensor:
        advantages_PG1 = advantages_PG[..., None]
        return advantages_PG1 + torch.minimum(ALPHA * groups.old_entropy_PGT(), advantages_PG1.abs() / KAPPA)
