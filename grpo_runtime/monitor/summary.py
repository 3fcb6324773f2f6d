"""How the reward has moved over a run."""

import math
from statistics import fmean
from typing import NamedTuple

FRACTION = 0.1  # Of the logged steps, at each end. One step's reward is mostly the luck of its prompts.


class Change(NamedTuple):
    title: str
    before: float
    after: float


def before_and_after(history: list[dict[str, float]], last_step: int) -> list[Change]:
    """Of training and of evaluation, each if it was logged at least twice."""
    changes = []
    for name, title, fraction in (("reward", "Training reward", FRACTION), ("eval_reward", "Held-out reward", 0)):
        entries = [
            entry for entry in history if math.isfinite(entry.get(name, math.nan)) and entry["step"] <= last_step
        ]
        if len(entries) > 1:
            count = max(round(fraction * len(entries)), 1)
            ends = entries[:count], entries[-count:]
            steps = [f"{end[0]['step']} to {end[-1]['step']}" if count > 1 else end[0]["step"] for end in ends]
            means = (fmean(entry[name] for entry in end) for end in ends)
            changes.append(Change(f"{title} (step{'s' * (count > 1)} {steps[0]}, and {steps[1]})", *means))
    return changes
