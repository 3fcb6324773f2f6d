"""The next rollout of a run: it moves the run on through the data, and logs all that is sampled."""

from dataclasses import dataclass, field

from grpo_runtime.monitor.health import StallDetector

from ..options import NeuronOptions
from ..rollout.data_order import DatasetOrder, StreamOrder
from ..rollout.dynamic_sampling import replace_zero_std_groups
from ..rollout.generate import Rollout, RolloutGenerator
from ..types import Example
from .state import RunState


@dataclass
class RolloutSource:
    config: NeuronOptions
    order: DatasetOrder | StreamOrder
    generator: RolloutGenerator
    run: RunState
    stalls: StallDetector = field(default_factory=StallDetector)
    latest_metrics: dict[str, float] = field(default_factory=dict)

    def __call__(self) -> Rollout:
        rollout = self.generate()
        if max_tries := self.config.dynamic_sampling_tries:
            self.run.unlogged.add(replace_zero_std_groups(rollout, self.generate, max_tries))
        return rollout

    def generate(self) -> Rollout:
        run, number = self.run, self.run.rollouts_taken
        rollout = self.generator(self.order.examples(number), number, run.progress, self.examples_to_prefetch)
        run.rollouts_taken += 1
        run.progress.num_input_tokens_seen += rollout.tokens
        run.unlogged.add(rollout.metrics | {"num_tokens": run.progress.num_input_tokens_seen})
        self.stalls.observe(rollout.metrics, self.generator.rewards.names)
        self.latest_metrics = rollout.metrics
        return rollout

    def examples_to_prefetch(self) -> list[Example] | None:
        config, following = self.config, self.run.rollouts_taken + 1
        first_micro_batch = following * config.steps_per_generation * config.num_iterations
        is_needed = first_micro_batch < self.run.progress.max_steps * config.gradient_accumulation_steps
        return self.order.examples(following) if config.vllm_overlap and is_needed else None
