"""A subclass of Tunix's learner."""

from typing import Any

from tunix.rl.grpo.grpo_learner import GRPOLearner


class AlwaysScales(GRPOLearner):
    def train(self, *args: Any, **kwargs: Any) -> None:
        self.algo_config.advantage_estimator = "grpo"
        super().train(*args, **kwargs)
