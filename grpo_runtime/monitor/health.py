"""The signs that a run is learning nothing."""

import math
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

ROLLOUTS_IN_A_ROW = 5
FIRST_ROLLOUTS = 3  # A reward that stops varying later may only have been learned.
COLLAPSE = 0.1  # Of the longest mean length so far
SIGNS = {
    "frac_reward_zero_std": (
        1.0,
        "every group's rewards were equal, so every advantage was 0. Check the reward function against some "
        "completions, or try easier prompts, a higher temperature or more generations.",
    ),
    "completions/clipped_ratio": (
        0.95,
        "nearly every completion was cut off before it ended. Raise max_completion_length, or check the stop token "
        "and the chat template.",
    ),
}


def constant_reward(name: str, value: float | None) -> str:
    """The warning for one that has given every completion the same."""
    if value is None:
        return f"The reward {name!r} returned None for every completion, so it teaches nothing. Check what it skips."
    return (
        f"The reward {name!r} gave every completion {value:g}, so it teaches nothing. If it compares with a column, "
        "check that both have one type: '7' is not 7, and a chat's completion is a list of messages."
    )


def collapse_in(mean_lengths: Sequence[float]) -> str:
    """A warning, if the completions of the last two rollouts are a small part of what they were."""
    if len(mean_lengths) < 3 or max(mean_lengths[-2:]) > COLLAPSE * max(mean_lengths):
        return ""
    return (
        f"The mean length of a completion has fallen from {max(mean_lengths):.3g} tokens to {mean_lengths[-1]:.3g}. "
        "Unless short replies are the aim, a reward favours them, or learning_rate is too high."
    )


@dataclass
class StallDetector:
    streaks: Counter[str] = field(default_factory=Counter)
    first_rollouts: list[dict[str, float]] = field(default_factory=list)
    mean_lengths: list[float] = field(default_factory=list)  # The longest so far, and the last two
    has_collapsed: bool = False

    def observe(self, metrics: dict[str, float], reward_names: Sequence[str] = ()) -> None:
        """Of one rollout."""
        for name, (least, text) in SIGNS.items():
            self.streaks[name] = self.streaks[name] + 1 if metrics[name] >= least else 0
            if self.streaks[name] == ROLLOUTS_IN_A_ROW:
                warnings.warn(f"In the last {ROLLOUTS_IN_A_ROW} rollouts {text}", stacklevel=1)
        if len(self.first_rollouts) < FIRST_ROLLOUTS:
            self.first_rollouts.append(dict(metrics))
            if len(self.first_rollouts) == FIRST_ROLLOUTS and len(reward_names) > 1:  # One alone makes groups flat.
                for name in reward_names:
                    self.warn_if_constant(name)
        if "completions/mean_length" in metrics and not self.has_collapsed:
            self.observe_length(metrics["completions/mean_length"])

    def warn_if_constant(self, name: str) -> None:
        def values_of(statistic: str) -> set[float]:
            found = (metrics.get(f"rewards/{name}/{statistic}", math.nan) for metrics in self.first_rollouts)
            return {round(value, 9) for value in found if not math.isnan(value)}

        if len(means := values_of("mean")) <= 1 and not any(values_of("std")):
            warning = constant_reward(name, min(means, default=None))
            warnings.warn(f"{warning} That is so in the first {FIRST_ROLLOUTS} rollouts.", stacklevel=1)

    def observe_length(self, mean_length: float) -> None:
        lengths = [*self.mean_lengths, mean_length]
        self.mean_lengths = [max(lengths), *lengths[-2:]]
        if warning := collapse_in(lengths):
            warnings.warn(warning, stacklevel=1)
            self.has_collapsed = True


@dataclass
class SkippedSteps:
    """The steps whose gradient was not finite."""

    total: int = 0
    in_a_row: int = 0

    def allows(self, grad_norm: float, step: int, most_in_a_row: int) -> bool:
        """Whether the optimizer may take this step."""
        if math.isfinite(grad_norm):
            self.in_a_row = 0
            return True
        if self.in_a_row >= most_in_a_row:
            before = f", as were those of the {self.in_a_row} before it" if self.in_a_row else ""
            raise FloatingPointError(
                f"The gradient of step {step} is not finite{before}, so the step was not taken. "
                "Lower learning_rate, or check the scale of the rewards."
            )
        self.total, self.in_a_row = self.total + 1, self.in_a_row + 1
        warnings.warn(f"The gradient of step {step} is not finite, so the weights are left as they were.", stacklevel=1)
        return False
