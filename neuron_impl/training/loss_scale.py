"""Dynamic loss scaling, so that small gradients do not underflow in fp16."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

GROWTH_INTERVAL = 2000  # Steps without an overflow, after which the scale doubles


@dataclass
class LossScale:
    value: float = 2.0**16
    good_steps: int = 0

    def lower_values(self) -> Iterator[float]:
        """To try in turn after an overflow. PyTorch's GradScaler would skip the step, and lose its rollout."""
        return (self.value / 2**halvings for halvings in range(1, int(math.log2(self.value)) + 1))

    def has_worked(self, value: float) -> None:
        self.good_steps = self.good_steps + 1 if value == self.value else 0
        self.value = value * 2 if self.good_steps and self.good_steps % GROWTH_INTERVAL == 0 else value
