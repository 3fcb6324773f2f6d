"""What is logged, under TRL's names."""

from statistics import fmean

import torch
from torch import Tensor

from .advantages import std, total_reward


def length_metrics(lengths: list[int], finished: list[bool]) -> dict[str, float]:
    metrics = {"completions/clipped_ratio": 1 - fmean(finished)}
    terminated = [length for length, done in zip(lengths, finished, strict=True) if done] or [0]
    for kind, values in (("length", lengths), ("terminated_length", terminated)):
        metrics[f"completions/mean_{kind}"] = fmean(values)
        metrics[f"completions/min_{kind}"] = min(values)
        metrics[f"completions/max_{kind}"] = max(values)
    return metrics


def reward_metrics(names: list[str], rewards_BF: Tensor, weights_F: Tensor, group_size: int) -> dict[str, float]:
    totals_PG = total_reward(rewards_BF, weights_F).view(-1, group_size)
    metrics = {
        "reward": totals_PG.nanmean().item(),
        "reward_std": std(totals_PG.flatten()).item(),
        "frac_reward_zero_std": (std(totals_PG) < 1e-8).double().mean().item(),
    }
    for name, rewards_B in zip(names, rewards_BF.T, strict=True):
        metrics[f"rewards/{name}/mean"] = rewards_B.nanmean().item()
        metrics[f"rewards/{name}/std"] = std(rewards_B).item()
    return metrics


def update_metrics(micro_batches: list[dict[str, Tensor]], by_micro_batch: bool) -> dict[str, float]:
    """A statistic of each list of values that the micro-batches logged."""
    metrics = {}
    for name in micro_batches[0]:
        lists = [logged[name].cpu().double() for logged in micro_batches]
        metrics[name] = fmean(statistic(name, v) for v in (lists if by_micro_batch else [torch.cat(lists)]))
    return metrics


def statistic(name: str, values: Tensor) -> float:
    """The mean, unless the name says otherwise. That of nothing is 0."""
    if not values.any():
        return 0.0
    if name.endswith("/effective_sample_size"):  # Kish's, as a share of the values
        return (values.mean().square() / values.square().mean()).item()
    return {"min": values.min, "max": values.max}.get(name.rpartition("/")[2], values.mean)().item()
