"""The log-prob of each target token and the entropy there, with no gather and no scatter."""

import torch
from torch import Tensor


def log_probs_and_entropy(logits_TV: Tensor, targets_T: Tensor, entropy_gradient: bool = False) -> Tensor:
    """The first row of the result has the log-probs, and the second the entropies."""
    shifted_TV = logits_TV - logits_TV.detach().amax(-1, keepdim=True)
    exps_TV = shifted_TV.exp()
    total_T = exps_TV.sum(-1)
    # A comparison picks the target, since the gradient of gather() is a scatter over the whole vocabulary.
    is_target_TV = torch.arange(logits_TV.shape[1], device=logits_TV.device) == targets_T[:, None]
    log_probs_T = torch.where(is_target_TV, shifted_TV, 0).sum(-1) - total_T.log()
    with torch.set_grad_enabled(entropy_gradient and torch.is_grad_enabled()):
        entropy_T = total_T.log() - (exps_TV * torch.where(exps_TV > 0, shifted_TV, 0)).sum(-1) / total_T
    return torch.stack([log_probs_T, entropy_T])
