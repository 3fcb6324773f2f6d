"""A subclass of the trainer that Unsloth rewrites. As a script, it trains with the `scale_rewards` that it is given."""

import sys
from importlib import import_module
from typing import Any

if __name__ == "__main__":  # Only a GPU lets it run as it is.
    import_module("conformance.subjects.peers.unsloth.shims")

import unsloth  # noqa: F401
from trl import GRPOTrainer


class AlwaysScales(GRPOTrainer):
    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.scale_rewards = "group"
        return super().train(*args, **kwargs)


if __name__ == "__main__":
    from reproductions.of_unsloth import trainer

    options = {"max_steps": 2, "gradient_accumulation_steps": 2, "beta": 0.1, "optim": "adamw_torch"}
    trainer(cls=AlwaysScales, **options, scale_rewards=sys.argv[1], learning_rate=1e-3).train()
