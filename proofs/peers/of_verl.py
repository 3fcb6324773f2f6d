"""A subclass of verl's trainer."""

from typing import Any

from verl.trainer.ppo.v1 import PPOTrainerSync


class AlwaysScales(PPOTrainerSync):
    def __init__(self, config: Any) -> None:
        config.algorithm.norm_adv_by_std_in_grpo = True
        super().__init__(config)
