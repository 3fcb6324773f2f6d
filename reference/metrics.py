"""What is logged, under TRL's names. Only the adaptive entropy coefficient reads any of it."""

from statistics import fmean

import torch
from torch import Tensor

from .advantages import is_flat, std, total_reward
from .config import BaseConfig, Config, RLOOConfig
from .losses import LossInputs, clip_range, importance_ratio, vespo_weight
from .objective import entropy_bonus, high_entropy_tokens, kl_term, sampler_ratios


def length_metrics(lengths: list[int], finished: list[bool]) -> dict[str, float]:
    metrics = {"completions/clipped_ratio": 1 - fmean(finished)}
    terminated = [length for length, done in zip(lengths, finished, strict=True) if done] or [0]
    for kind, values in (("length", lengths), ("terminated_length", terminated)):
        metrics[f"completions/mean_{kind}"] = fmean(values)
        metrics[f"completions/min_{kind}"] = min(values)
        metrics[f"completions/max_{kind}"] = max(values)
    return metrics


def reward_metrics(names: list[str], rewards_PGF: Tensor, weights_F: Tensor) -> dict[str, float]:
    totals_PG = total_reward(rewards_PGF, weights_F)
    metrics = {"reward": totals_PG.nanmean(), "reward_std": std(totals_PG.flatten())}
    metrics["frac_reward_zero_std"] = is_flat(totals_PG).double().mean()
    for name, rewards_B in zip(names, rewards_PGF.flatten(0, 1).T, strict=True):
        metrics |= {f"rewards/{name}/mean": rewards_B.nanmean(), f"rewards/{name}/std": std(rewards_B)}
    return {name: value.item() for name, value in metrics.items() if not value.isnan()}


def log_policy(batch: LossInputs, loss: Tensor, config: BaseConfig) -> None:
    """What holds for any objective."""
    batch.log("loss", loss)
    batch.log("entropy", batch.entropy_BT)
    if isinstance(config, Config) and (config.entropy_coef or config.use_adaptive_entropy):
        batch.logged["bonus_entropy"] = batch.entropy_BT[high_entropy_tokens(batch, config.top_entropy_quantile)]
    if batch.sampler_log_probs_BT is not None:
        gap_BT = batch.old_log_probs_BT - batch.sampler_log_probs_BT
        for statistic in ("mean", "max"):
            batch.log(f"sampling/sampling_logp_difference/{statistic}", gap_BT.abs())
        if isinstance(config, Config) and batch.correction is not None:
            raw, truncated = sampler_ratios(batch, gap_BT, config)
            for statistic in ("min", "mean", "max"):
                batch.log(f"sampling/raw_importance_sampling_ratio/{statistic}", raw)
                batch.log(f"sampling/importance_sampling_ratio/{statistic}", batch.correction)
            batch.log("sampling/frac_modified_importance_sampling_ratio", truncated != raw)
            batch.log("sampling/effective_sample_size", batch.correction)


def log_objective(batch: LossInputs, loss: Tensor, config: Config | RLOOConfig) -> None:
    """How often the ratio was clipped, and the terms of the loss."""
    if isinstance(config, RLOOConfig):  # In a fork, the oracle's config is no instance of this `Config`.
        log_clipping(batch.sum_B1(batch.log_ratio_BT).exp(), batch, config)
        return
    ratio = importance_ratio(batch, config)
    if config.loss_type == "cispo":
        batch.log("cispo_clip_ratio", (ratio.clamp(max=config.epsilon_high) < ratio) & (batch.advantages_B1 > 0))
    elif config.loss_type == "vespo":
        batch.log("vespo/phi_seq_mean", vespo_weight(batch, config))
    elif config.loss_type != "sapo":
        log_clipping(ratio if config.delta is None else ratio.clamp(max=config.delta), batch, config)
    if config.beta:
        batch.log("kl", kl_term(batch, config))
    if config.entropy_coef or config.use_adaptive_entropy:
        batch.log("policy_loss", loss + entropy_bonus(batch, high_entropy_tokens(batch, config.top_entropy_quantile)))


def log_clipping(ratio: Tensor, batch: LossInputs, config: BaseConfig) -> None:
    lowest, highest = clip_range(config)
    low, high = (ratio < lowest) & (batch.advantages_B1 < 0), (ratio > highest) & (batch.advantages_B1 > 0)
    for name, clipped in {"low": low, "high": high, "region": low | high}.items():
        batch.log(f"clip_ratio/{name}_mean", clipped)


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
    if name.endswith("/effective_sample_size"):  # Kish's, as a fraction of the values
        return (values.mean().square() / values.square().mean()).item()
    return {"min": values.min, "max": values.max}.get(name.rpartition("/")[2], values.mean)().item()
