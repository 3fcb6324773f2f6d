"""PyTorch's own kernels. The axes are those of `attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.optim.adamw import adamw as functional_adamw

from grpo_runtime.devices import has_bf16

from ..backends.tracer import TracedTensor
from .attention import AttentionRule, in_fp32, without_autocast

LEAST_LOG_PROB = torch.finfo(torch.float16).min  # A token that the model rules out would have 0 x infinity.


def attend(
    rule: AttentionRule, query_BhQd: Tensor, key_BgSd: Tensor, value_BgSd: Tensor, visible_BQS: Tensor
) -> Tensor:
    """Its scores are in fp32, and are never stored. It has neither soft-capping nor sinks."""
    if not rule.is_plain:
        return rule.attend(query_BhQd, key_BgSd, value_BgSd, visible_BQS)

    def for_each_head(states_BgSd: Tensor) -> Tensor:
        """With a mask, `enable_gqa` would send a GPU to the kernel that stores the scores."""
        shared = query_BhQd.shape[1] // states_BgSd.shape[1]
        return states_BgSd[:, :, None].expand(-1, -1, shared, -1, -1).flatten(1, 2)

    # TorchNeuron copies strided inputs through the host.
    query, key, value = (each.contiguous() for each in (query_BhQd, for_each_head(key_BgSd), for_each_head(value_BgSd)))
    return scaled_dot_product_attention(query, key, value, visible_BQS[:, None], scale=rule.scaling)


def cache_scores(queries_xQd: Tensor, keys_xSd: Tensor) -> Tensor:
    return in_fp32(torch.matmul, queries_xQd, keys_xSd.mT)


def cache_scores_on_a_cpu(queries_xQd: Tensor, keys_xSd: Tensor) -> Tensor:
    """With the keys first, the library streams through them."""
    return in_fp32(torch.matmul, keys_xSd, queries_xQd.mT).mT


def cache_scores_on_cuda(queries_xQd: Tensor, keys_xSd: Tensor) -> Tensor:
    """cuBLAS gives fp32 from 16 bits, so the cache is read once and not copied. A traced graph takes the plain form."""
    has_out_dtype = torch.__version__ >= "2.8" and torch.version.hip is None
    if (
        keys_xSd.itemsize > 2
        or isinstance(queries_xQd, TracedTensor)
        or not (has_out_dtype and has_bf16(keys_xSd.device))
    ):
        return cache_scores(queries_xQd, keys_xSd)
    with without_autocast(keys_xSd.device):
        scores = torch.bmm(queries_xQd.flatten(0, -3), keys_xSd.flatten(0, -3).mT, torch.float32)
    return scores.unflatten(0, keys_xSd.shape[:-2])


class TargetLogProbs(torch.autograd.Function):
    """Half the passes over the logits that autograd would make. The entropies get no gradient."""

    @staticmethod
    def forward(ctx: Any, logits_TV: Tensor, targets_T1: Tensor) -> Tensor:
        log_probs_TV = logits_TV.log_softmax(-1)
        log_probs_T, probs_TV = log_probs_TV.gather(-1, targets_T1)[:, 0], log_probs_TV.exp()
        ctx.save_for_backward(probs_TV, targets_T1)
        return torch.stack([log_probs_T, -log_probs_TV.clamp_(min=LEAST_LOG_PROB).mul_(probs_TV).sum(-1)])

    @staticmethod
    def backward(ctx: Any, gradient_2T: Tensor) -> tuple[Tensor, None]:
        (probs_TV, targets_T1), gradient_T1 = ctx.saved_tensors, gradient_2T[0][:, None]
        return (probs_TV * -gradient_T1).scatter_add_(-1, targets_T1, gradient_T1), None


def log_probs_and_entropy(logits_TV: Tensor, targets_T: Tensor, entropy_gradient: bool = False) -> Tensor:
    if not entropy_gradient:
        return TargetLogProbs.apply(logits_TV, targets_T[:, None])
    log_probs_TV = logits_TV.log_softmax(-1)
    entropy_T = -(log_probs_TV.exp() * log_probs_TV.clamp(min=LEAST_LOG_PROB)).sum(-1)
    return torch.stack([log_probs_TV.gather(-1, targets_T[:, None])[:, 0], entropy_T])


def top_k(log_probs_BV: Tensor, count: int) -> Tensor:
    return log_probs_BV >= log_probs_BV.topk(min(count, log_probs_BV.shape[1])).values[:, -1:]


def top_p(log_probs_BV: Tensor, probs_BV: Tensor, mass_B1: Tensor) -> Tensor:
    falling_BV = probs_BV.sort(descending=True).values
    last_B1 = (falling_BV.cumsum(-1)[:, :-1] < mass_B1).sum(-1, keepdim=True)
    return probs_BV >= falling_BV.gather(-1, last_B1)


def adamw(
    weights: list[Tensor],
    gradients: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps_taken: int,
    **hyperparameters: float,
) -> None:
    """In place. It is given no `found_inf` or `grad_scale`, which TorchNeuron accepts and ignores."""
    steps = list(torch.full((len(weights),), float(steps_taken)).to(weights[0].device).unbind())
    options = {"fused": True, "amsgrad": False, "maximize": False, **hyperparameters}
    functional_adamw(weights, gradients, means, squares, [], steps, **options)  # type: ignore[arg-type]
