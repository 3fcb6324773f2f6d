"""A released import path."""

from grpo_runtime.rewards.functions import RewardError

__all__ = ["RewardError"]
