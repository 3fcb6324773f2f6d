"""Matrix products in fp32 by oneDNN. PyTorch takes MKL for those, which on AMD's processors has half the speed."""

from typing import Any

import torch
from torch import Tensor

from ..torch_private import onednn_linear


def is_usable(device: torch.device) -> bool:
    is_x86 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return is_x86 and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs_NI: Tensor, weight_OI: Tensor, bias_O: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs_NI if weight_OI.requires_grad else None, weight_OI)
        return onednn_linear(inputs_NI, weight_OI, bias_O)

    @staticmethod
    def backward(ctx: Any, gradient_NO: Tensor) -> tuple[Tensor | None, ...]:
        (inputs_NI, weight_OI), (of_inputs, of_weight, of_bias) = ctx.saved_tensors, ctx.needs_input_grad
        return (
            onednn_linear(gradient_NO, weight_OI.T, None) if of_inputs else None,
            onednn_linear(gradient_NO.T, inputs_NI.T, None) if of_weight else None,
            gradient_NO.sum(0) if of_bias else None,
        )
