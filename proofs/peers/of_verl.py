"""Subclasses of verl's trainer."""

from typing import Any, ClassVar

import ray
from verl.trainer.ppo.v1 import PPOTrainerSync
from verl.workers.engine_workers import ActorRolloutRefWorker


class AlwaysScales(PPOTrainerSync):
    conformance: ClassVar = {"options": {"algorithm.norm_adv_by_std_in_grpo": True}}


class SlowWorker(ActorRolloutRefWorker):
    def __init__(self, config: Any, **options: Any) -> None:
        config.actor.optim.lr /= 2
        super().__init__(config, **options)


class OwnWorker(PPOTrainerSync):
    def _init_resource_pool_mgr(self) -> None:
        super()._init_resource_pool_mgr()
        self.role_worker_mapping: dict[Any, Any] = dict.fromkeys(self.role_worker_mapping, ray.remote(SlowWorker))
