"""bitsandbytes' 8-bit and paged AdamW, for eager mode on weights that are not sharded."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..options import NeuronOptions
from ..parallel.layout import Placement
from .optimizer import StaticOptimizer

CLASSES = {
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit"), "AdamW8bit"),
    **{"paged_adamw_8bit": "PagedAdamW8bit", "paged_adamw_32bit": "PagedAdamW32bit"},
}


class BitsAndBytesOptimizer(StaticOptimizer):
    def __init__(self, placement: Placement, config: NeuronOptions, model: torch.nn.Module) -> None:
        super().__init__(placement, config)
        groups = [
            {"params": [weight for weight, each in zip(self.weights, self.decays, strict=True) if each == decays]}
            for decays in (True, False)
        ]
        self.inner = getattr(
            import_module("bitsandbytes.optim"), CLASSES[getattr(config.optim, "value", config.optim)]
        )(groups)
        for module in model.modules():  # As transformers does: their rare, large gradients are unstable in 8 bits.
            if isinstance(module, torch.nn.Embedding) and module.weight.requires_grad:
                self.inner.mng.register_module_override(module, "weight", {"optim_bits": 32})

    def zero_moments(self) -> list[Tensor]:
        return []

    def apply(self, adamw: Callable[..., None], gradients: list[Tensor]) -> None:
        config = self.config
        for group, decay in zip(self.inner.param_groups, (config.weight_decay, 0.0), strict=True):
            group.update(lr=self.param_groups[0]["lr"], weight_decay=decay, eps=config.adam_epsilon)
            group["betas"] = config.adam_beta1, config.adam_beta2
        self.placement.expose_gradients(gradients, self.inner.step)

    def state_dict(self) -> dict[str, Any]:
        """Its moments stay quantized, so that a run resumes exactly."""
        return torch.optim.Optimizer.state_dict(self) | {"state": self.inner.state_dict()["state"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if any("exp_avg" in each for each in state_dict["state"].values()):
            raise ValueError("The checkpoint has AdamW's moments in fp32. Resume it on the back end that wrote it.")
        self.inner.load_state_dict(self.inner.state_dict() | {"state": state_dict["state"]})
