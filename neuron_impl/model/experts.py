"""A mixture of experts at static shapes: every expert takes every token, and the router's weights pick among them.

That costs as many times the arithmetic as there are experts for each that a token is sent to. Decoding is bound by
reading the weights, and loses little.

Axes: T tokens, k chosen experts, E experts, D features.
"""

from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ExpertsInterface

from .transformers_private import gated

IMPLEMENTATION = "grpo_static"


def has_experts(model: torch.nn.Module) -> bool:
    return any(hasattr(module, "has_gate") for module in model.modules())


def all_experts(experts: Any, hidden_TD: Tensor, chosen_Tk: Tensor, weights_Tk: Tensor) -> Tensor:
    def projected(inputs_ETx: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        outputs_ETy = inputs_ETx @ (weight if experts.is_transposed else weight.mT)
        return outputs_ETy + getattr(experts, f"{name}_bias")[:, None] if experts.has_bias else outputs_ETy

    count = experts.down_proj.shape[0]
    inputs_ETD = hidden_TD.expand(count, -1, -1)
    if experts.has_gate:
        inner_ETI = gated(experts, projected(inputs_ETD, "gate_up_proj"))
    else:
        inner_ETI = experts.act_fn(projected(inputs_ETD, "up_proj"))
    is_chosen_ETk = chosen_Tk == torch.arange(count, device=chosen_Tk.device)[:, None, None]
    weights_ET1 = torch.where(is_chosen_ETk, weights_Tk, 0).sum(-1, keepdim=True)
    return (projected(inner_ETI, "down_proj") * weights_ET1).sum(0).to(hidden_TD.dtype)


ExpertsInterface.register(IMPLEMENTATION, all_experts)
