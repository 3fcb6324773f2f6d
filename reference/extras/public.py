"""Every name that `_lazy.py` leads to. A class whose arguments have new names keeps its released ones here."""

# ruff: noqa: F401

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from grpo_runtime.checkpoint.folders import CheckpointError, OnRankZero, check_unused, find_checkpoint
from grpo_runtime.checkpoint.manager import CheckpointManager
from grpo_runtime.monitor.health import SkippedSteps as Skips
from grpo_runtime.monitor.health import StallDetector as Symptoms
from grpo_runtime.monitor.progress import Progress
from grpo_runtime.options import Options
from grpo_runtime.rewards.builtin import answers_in, exact_match, length_penalty, math_answer, text_of, think_format
from grpo_runtime.rewards.functions import RewardError
from grpo_runtime.vllm import Completion, EngineError, weight_sync
from grpo_runtime.vllm.options import check_correction, check_vllm_options, warn_of_extremes
from grpo_runtime.vllm.protocol import sampling_requests
from grpo_runtime.vllm.rank_zero import RankZero

from ..advantages import rloo_advantages
from ..config import Conventions
from ..objective import rloo_loss
from .config import GRPOConfig, RLOOConfig
from .trainer import GRPOTrainer, RLOOTrainer
from .truncation import truncate_with_protected_tokens

AllGather = Callable[[Any], list[Any]]


def alias(name: str) -> Any:
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


class Keeper(CheckpointManager):
    first, from_all, journal = alias("on_rank_zero"), alias("all_gather"), alias("run_log")
    is_first, is_alone, is_changing = alias("is_rank_zero"), alias("is_single_process"), alias("is_updating")

    def __init__(
        self,
        config: Options,
        state: Any,
        write: Callable[[Path], None],
        first: OnRankZero,
        from_all: AllGather,
        is_first: bool,
        is_alone: bool,
        written: list[Path] | None = None,
        owns_folder: bool = False,
        is_changing: bool = False,
        is_saving: bool = False,
        was_signalled: bool = False,
        has_failed: bool = False,
        skips: Skips | None = None,
    ) -> None:
        flags = owns_folder, is_changing, is_saving, was_signalled, has_failed
        super().__init__(
            config, state, write, first, from_all, is_first, is_alone, written or [], *flags, skips or Skips()
        )


class FirstRank(RankZero):
    is_here, from_all = alias("is_rank_zero"), alias("all_gather")

    def __init__(self, is_here: bool, from_all: AllGather) -> None:
        super().__init__(is_here, from_all)


class ShakenPolicy:
    """A policy whose `perturbed` has its released name."""

    def __init__(self, policy: Any) -> None:
        self.policy, self.perturbed = policy, policy.shaken

    def __getattr__(self, name: str) -> Any:
        return getattr(self.policy, name)


class VllmSampler(weight_sync.VllmSampler):
    first = alias("rank_zero")

    def __init__(
        self, policy: Any, first: RankZero, config: Options, tokenizer: Any, stop_ids: Collection[int]
    ) -> None:
        super().__init__(
            ShakenPolicy(policy) if hasattr(policy, "shaken") else policy, first, config, tokenizer, stop_ids
        )
