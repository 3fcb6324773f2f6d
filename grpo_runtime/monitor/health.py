"""The signs that a run is learning nothing."""

import math
import warnings
from collections import Counter
from dataclasses import dataclass, field

ROLLOUTS_IN_A_ROW = 5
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


@dataclass
class StallDetector:
    streaks: Counter[str] = field(default_factory=Counter)

    def observe(self, metrics: dict[str, float]) -> None:
        """Of one rollout."""
        for name, (least, text) in SIGNS.items():
            self.streaks[name] = self.streaks[name] + 1 if metrics[name] >= least else 0
            if self.streaks[name] == ROLLOUTS_IN_A_ROW:
                warnings.warn(f"In the last {ROLLOUTS_IN_A_ROW} rollouts {text}", stacklevel=1)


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
