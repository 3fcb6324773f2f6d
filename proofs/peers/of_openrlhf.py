"""A subclass of OpenRLHF's experience maker."""

from typing import Any

from openrlhf.trainer.ppo_utils.experience_maker import RemoteExperienceMaker


class AlwaysScales(RemoteExperienceMaker):
    def compute_advantages_and_returns(self, *args: Any, **kwargs: Any) -> Any:
        self.advantage_estimator = self.args.algo.advantage.estimator = "group_norm"
        return super().compute_advantages_and_returns(*args, **kwargs)
