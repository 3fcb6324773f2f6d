"""The next rollout of a run, with DAPO's dynamic sampling (arXiv:2503.14476).

Each try is a whole rollout of the next prompts, so it has the shapes of any other and its own place in the data.
"""

from dataclasses import dataclass, field
from typing import Any

from grpo_runtime.monitor.health import StallDetector

from ..ops import masked_std
from ..training.state import RunState
from .generate import Rollout, RolloutMaker
from .prompts import PromptOrder, StreamOrder


@dataclass
class Drawer:
    config: Any
    order: PromptOrder | StreamOrder
    roll_out: RolloutMaker
    run: RunState
    stalls: StallDetector = field(default_factory=StallDetector)
    latest_metrics: dict[str, float] = field(default_factory=dict)

    def __call__(self) -> Rollout:
        rollout, size, tries = self.draw(), self.config.num_generations, 0
        places = [place for place, is_flat in enumerate(flat_groups(rollout)) if is_flat]
        while places and tries < self.config.dynamic_sampling_tries:
            spare, tries = self.draw(), tries + 1
            useful = [place for place, is_flat in enumerate(flat_groups(spare)) if not is_flat]
            for place, source in zip(places, useful, strict=False):
                rollout.samples[place * size : (place + 1) * size] = spare.samples[source * size : (source + 1) * size]
                rollout.rewards.values_PGF[place] = spare.rewards.values_PGF[source]
            places = places[len(useful) :]
        if self.config.dynamic_sampling_tries:
            self.run.unlogged.add({"dynamic_sampling/tries": tries, "dynamic_sampling/flat_groups_left": len(places)})
        return rollout

    def draw(self) -> Rollout:
        """All that is sampled is logged, whether or not it is trained on."""
        run = self.run
        rollout = self.roll_out(self.order.rows(run.rollouts_taken), run.rollouts_taken, run.progress)
        run.rollouts_taken += 1
        run.progress.num_input_tokens_seen += rollout.tokens
        run.unlogged.add(rollout.metrics | {"num_tokens": run.progress.num_input_tokens_seen})
        self.stalls.observe(rollout.metrics)
        self.latest_metrics = rollout.metrics
        return rollout


def flat_groups(rollout: Rollout) -> list[bool]:
    return (masked_std(*rollout.rewards.combined()) < 1e-8).tolist()
