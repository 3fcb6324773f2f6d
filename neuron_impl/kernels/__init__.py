"""The computations that depend on the device: attention, token log-probs, sampling and the optimizer's step.

XLA takes static forms, which its compiler fuses. Any other device takes PyTorch's own kernels.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from . import fused
from .attention import AttentionRule, in_fp32
from .small_matmul import times_transposed
from .token_log_probs import log_probs_and_entropy
from .token_sampling import BISECTION, CutOffs

__all__ = ["Kernels", "kernels_for"]

STORED_SCORES_BLOCK = 256


@dataclass(frozen=True)
class Kernels:
    attend: Callable[[AttentionRule, Tensor, Tensor, Tensor, Tensor], Tensor]
    query_block: int | None  # The queries of a row that attend in one call. With None, the row's shape decides.
    cache_scores: Callable[[Tensor, Tensor], Tensor]  # A few queries times a KV cache's keys, in fp32
    log_probs_and_entropy: Callable[[Tensor, Tensor, bool], Tensor]
    cut_offs: CutOffs
    adamw: Callable[..., None] | None  # Outside a graph

    def queries_at_once(self, rule: AttentionRule) -> int | None:
        return self.query_block if rule.is_plain or not self.query_block else STORED_SCORES_BLOCK


STATIC = Kernels(AttentionRule.attend, None, partial(in_fp32, times_transposed), log_probs_and_entropy, BISECTION, None)
# A CPU sorts more slowly than it bisects, and TorchNeuron sorts on the CPU.
FUSED = Kernels(
    fused.attend,
    STORED_SCORES_BLOCK,  # TorchNeuron's fused attention takes no mask, so with one it stores the scores.
    fused.cache_scores,
    fused.log_probs_and_entropy,
    CutOffs(fused.top_k, BISECTION.top_p),
    fused.adamw,
)
BY_DEVICE = {
    "xla": STATIC,
    "cpu": replace(FUSED, cache_scores=fused.cache_scores_on_a_cpu),
    "cuda": replace(
        FUSED, query_block=1024, cache_scores=fused.cache_scores_on_cuda, cut_offs=CutOffs(fused.top_k, fused.top_p)
    ),
}


def kernels_for(device: torch.device) -> Kernels:
    return BY_DEVICE.get(device.type, FUSED)
