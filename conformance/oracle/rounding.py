"""Other ways in which bf16 or TF32 could have rounded the oracle's run."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

# Of a weight. Noise that is uniform within this is as large as the error of rounding to bf16.
JITTER = 0.72 * 2.0**-8
TF32_JITTER = JITTER / 8
SAME = 1e-9  # Two log-probs in fp64 that are this close came from the same weights.


@dataclass(frozen=True)
class Rounding:
    draw: int = 0  # Each but 0 jitters the weights in its own way, so that every later rounding falls differently.
    shift: float = 0.0  # In a token's log-prob. All that meets a threshold is moved as that much error would move it.
    jitter: float = JITTER


def rounded_as(rounding: Rounding, trainer_class: type) -> type:
    class Jittered(trainer_class):
        @cached_property
        def jitter(self) -> dict[str, Tensor]:
            """Fixed for the run, as the same weights must give the same log-probs."""
            factors = {}
            for name, weight in self.model.named_parameters():
                generator = torch.Generator().manual_seed(zlib.crc32(f"{rounding.draw} {name}".encode()))
                factors[name] = 1 + rounding.jitter * (2 * torch.rand(weight.shape, generator=generator) - 1)
            return factors

        def log_probs(self, prompt_ids: Any, completion_ids: Any, weights: Any = None, *args: Any, **kw: Any) -> Any:
            weights = dict(self.model.named_parameters()) | (weights or {})
            jittered = {name: weight * self.jitter[name] for name, weight in weights.items()}
            return super().log_probs(prompt_ids, completion_ids, jittered, *args, **kw)

    class Shifted(trainer_class):
        def __init__(self, model: Any, config: Any, *args: Any) -> None:
            if 0 < getattr(config, "top_entropy_quantile", 1) < 1:
                config.top_entropy_quantile = min(max(config.top_entropy_quantile + rounding.shift, 0), 1)
            if getattr(config, "use_adaptive_entropy", False):
                config.entropy_target += rounding.shift / 4  # A mean over tokens, so it is rounded less
            super().__init__(model, config, *args)

        def sampler_log_probs(self, trajectories: Any, old_BT: Tensor) -> Tensor | None:
            if (sampler_BT := super().sampler_log_probs(trajectories, old_BT)) is None:
                return None
            is_summed = getattr(self.args, "vllm_importance_sampling_mode", "token").startswith("sequence")
            return sampler_BT - shift_B1(old_BT.new_tensor([[sum(each.mask)] for each in trajectories]), is_summed)

        def loss(self, batch: Any) -> Tensor:
            lengths_B1, log_probs_BT = batch.mask_BT.sum(dim=1, keepdim=True), batch.log_probs_BT

            def shifted(other_BT: Tensor, is_summed: bool) -> Tensor:
                return other_BT + shift_B1(lengths_B1, is_summed) * ((log_probs_BT - other_BT).abs() > SAME)

            batch.old_log_probs_BT = shifted(batch.old_log_probs_BT, has_sequence_ratios(self.args))
            if has_kl_thresholds(self.args):
                batch.ref_log_probs_BT = shifted(batch.ref_log_probs_BT, is_summed=False)
            return super().loss(batch)

    def shift_B1(lengths_B1: Tensor, is_summed: bool) -> Tensor:
        """The errors of a completion's tokens partly cancel in their sum."""
        return rounding.shift / lengths_B1.clamp(min=1) ** (0.5 * is_summed)

    return Jittered if rounding.draw else Shifted


def has_sequence_ratios(config: Any) -> bool:
    """RLOO's config has neither option."""
    return getattr(config, "importance_sampling_level", "sequence") != "token" or config.loss_type == "vespo"


def has_kl_thresholds(config: Any) -> bool:
    return bool(config.kl_clamp or config.kl_log_ratio_clamp or config.kl_estimator == "abs")
