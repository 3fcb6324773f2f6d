"""What is logged, under TRL's names."""

import math
from collections import defaultdict
from statistics import fmean

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..ops import masked_max, masked_mean, masked_min, masked_std
from ..options import NeuronOptions
from ..types import Trajectory
from .advantages import Rewards
from .importance_sampling import GAP, sampling_metrics
from .objective import TokenValues, loss_spec

LATEST_ONLY = ("grad_norm", "learning_rate", "num_tokens", "skipped_steps", "sampling/policy_version")


def length_metrics(lengths: list[int], finished: list[bool]) -> dict[str, float]:
    lengths_B, finished_B = torch.tensor(lengths, dtype=torch.float64), torch.tensor(finished)
    metrics = {"completions/clipped_ratio": finished.count(False) / len(finished)}
    for kind, mask_B in {"length": torch.ones_like(finished_B), "terminated_length": finished_B}.items():
        for name, statistic in {"mean": masked_mean, "min": masked_min, "max": masked_max}.items():
            metrics[f"completions/{name}_{kind}"] = statistic(lengths_B, mask_B).item()
    return metrics


def reward_metrics(names: list[str], rewards: Rewards) -> dict[str, float]:
    rewards_BF, scores = rewards.values_PGF.flatten(0, 1), rewards.combined()

    def mean_and_std(values_B: Tensor, given_B: Tensor) -> tuple[float, float]:
        mean = masked_mean(values_B, given_B).item() if given_B.any() else math.nan
        return mean, masked_std(values_B, given_B).item()

    metrics = {"frac_reward_zero_std": rewards.zero_std_groups().double().mean().item()}
    metrics["reward"], metrics["reward_std"] = mean_and_std(scores.totals_PG.flatten(), scores.scored_PG.flatten())
    for name, rewards_B in zip(names, rewards_BF.T, strict=True):
        metrics[f"rewards/{name}/mean"], metrics[f"rewards/{name}/std"] = mean_and_std(rewards_B, ~rewards_B.isnan())
    return metrics


def token_metrics(values_BT: TokenValues, trajectories: list[Trajectory], config: NeuronOptions) -> dict[str, float]:
    counted_BT = pad_sequence([torch.tensor(trajectory.counted) for trajectory in trajectories], batch_first=True)
    first_BT = (torch.arange(counted_BT.shape[1]) == 0).expand_as(counted_BT)
    logged = {name: (each, counted_BT) for name, each in (values_BT.by_token | {"entropy": values_BT.entropy}).items()}
    logged |= {name: (each, first_BT) for name, each in values_BT.by_completion.items()}
    metrics = sampling_metrics(*logged.pop(GAP), config) if GAP in logged else {}
    metrics |= {name: masked_mean(each.flatten(), mask.flatten()).item() for name, (each, mask) in logged.items()}
    metrics["loss"] = values_BT.loss.sum().item()
    if loss_spec(config).entropy_bonus:
        metrics["policy_loss"] = metrics["loss"] + values_BT.bonus.sum().item()
    if "clip_ratio/low_mean" in logged:
        low, high = logged["clip_ratio/low_mean"], logged["clip_ratio/high_mean"]
        metrics["clip_ratio/region_mean"] = metrics["clip_ratio/low_mean"] + metrics["clip_ratio/high_mean"]
        metrics["clip_ratio/low_min"] = masked_min(masked_mean(*low), low[1].any(-1)).item()
        metrics["clip_ratio/high_max"] = masked_max(masked_mean(*high), high[1].any(-1)).item()
    return metrics


def bonus_entropy(values_BT: TokenValues, trajectories: list[Trajectory]) -> float:
    in_bonus_BT = pad_sequence([torch.tensor(trajectory.in_bonus) for trajectory in trajectories], batch_first=True)
    return masked_mean(values_BT.entropy.flatten(), in_bonus_BT.flatten()).item()


class MetricMeans:
    """The means of the metrics since they were last taken."""

    def __init__(self) -> None:
        self.entries: dict[str, list[tuple[float, float]]] = defaultdict(list)

    def add(self, metrics: dict[str, float], weight: float = 1) -> None:
        for name, value in metrics.items():
            if name in LATEST_ONLY:
                self.entries.pop(name, None)
            if math.isfinite(value):  # Not of a reward function that scored nothing, or of a step that was skipped
                self.entries[name].append((value, weight))

    def take(self) -> dict[str, float]:
        entries, self.entries = self.entries, defaultdict(list)
        return {
            name: fmean(value * weight for value, weight in pairs) / fmean(weight for _, weight in pairs)
            for name, pairs in entries.items()
        }
