"""Masked or truncated importance sampling (TIS), for a sampler whose log-probs are not quite the trainer's."""

import math

import torch
from torch import Tensor

from ..options import NeuronOptions
from .losses import Numbers, Slots

GAP = "sampling/gap"  # The old policy's log-prob less the sampler's. It is not logged as it is.


def correction_mode(config: NeuronOptions) -> str | None:
    return config.vllm_importance_sampling_mode if config.vllm_importance_sampling_correction else None


def ratio_range(config: NeuronOptions) -> dict[str, float]:
    return {
        "lowest_ratio": config.vllm_importance_sampling_clip_min or 0,
        "highest_ratio": config.vllm_importance_sampling_clip_max or math.inf,
    }


def correction_weights(gap_T: Tensor, slots: Slots, mode: str, numbers: Numbers) -> Tensor:
    return bounded((slots.completion_sum(gap_T) if mode.startswith("sequence") else gap_T).exp(), mode, numbers)


def bounded(ratios: Tensor, mode: str, numbers: Numbers) -> Tensor:
    lowest, highest = numbers["lowest_ratio"], numbers["highest_ratio"]
    if mode.endswith("mask"):
        return torch.where((ratios < lowest) | (ratios > highest), 0, ratios)
    return torch.minimum(torch.maximum(ratios, lowest), highest)


def sampling_metrics(gap_BT: Tensor, counted_BT: Tensor, config: NeuronOptions) -> dict[str, float]:
    """On the host. A statistic of nothing is 0."""

    def statistics(name: str, values: Tensor, *kinds: str) -> dict[str, float]:
        return {f"sampling/{name}/{kind}": getattr(values, kind)().item() if len(values) else 0.0 for kind in kinds}

    metrics = statistics("sampling_logp_difference", gap_BT[counted_BT].abs(), "mean", "max")
    if mode := correction_mode(config):
        ratios = (gap_BT.sum(1) if mode.startswith("sequence") else gap_BT[counted_BT]).exp()
        weights = bounded(ratios, mode, {name: ratios.new_tensor(end) for name, end in ratio_range(config).items()})
        metrics |= statistics("raw_importance_sampling_ratio", ratios, "min", "mean", "max")
        metrics |= statistics("importance_sampling_ratio", weights, "min", "mean", "max")
        count, squares = len(weights) or 1, weights.square().sum().item()
        metrics["sampling/frac_modified_importance_sampling_ratio"] = (weights != ratios).sum().item() / count
        metrics["sampling/effective_sample_size"] = weights.sum().item() ** 2 / (count * squares or 1)
    return metrics
