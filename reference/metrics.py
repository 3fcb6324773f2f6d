"""What is logged about a rollout, under TRL's names."""

from statistics import fmean

from torch import Tensor

from .advantages import sample_std


def length_metrics(lengths: list[int], finished: list[bool]) -> dict[str, float]:
    metrics = {"completions/clipped_ratio": 1 - fmean(finished)}
    terminated = [length for length, done in zip(lengths, finished, strict=True) if done] or [0]
    for kind, values in (("length", lengths), ("terminated_length", terminated)):
        metrics[f"completions/mean_{kind}"] = fmean(values)
        metrics[f"completions/min_{kind}"] = min(values)
        metrics[f"completions/max_{kind}"] = max(values)
    return metrics


def reward_metrics(names: list[str], rewards_BF: Tensor, totals_PG: Tensor) -> dict[str, float]:
    metrics = {
        "reward": totals_PG.nanmean().item(),
        "reward_std": sample_std(totals_PG.flatten()).item(),
        "frac_reward_zero_std": (sample_std(totals_PG) < 1e-8).double().mean().item(),
    }
    for name, rewards_B in zip(names, rewards_BF.T, strict=True):
        metrics[f"rewards/{name}/mean"] = rewards_B.nanmean().item()
        metrics[f"rewards/{name}/std"] = sample_std(rewards_B).item()
    return metrics
