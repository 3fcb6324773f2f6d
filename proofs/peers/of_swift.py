"""A subclass of ms-swift's trainer. As a script, it trains with the `scale_rewards` that it is given."""

import sys
from typing import Any

from swift.rlhf_trainers.grpo_trainer import GRPOTrainer
from swift.trainers import TrainerFactory


class AlwaysScales(GRPOTrainer):
    def train(self, *args: Any, **kwargs: Any) -> Any:
        self.scale_rewards = "group"
        return super().train(*args, **kwargs)


if __name__ == "__main__":
    from reproductions.of_swift import run
    from reproductions.tiny import EOS, PAD, Model

    TrainerFactory.get_trainer_cls = lambda _: AlwaysScales
    options: dict[str, Any] = {
        "max_steps": 2,
        "max_completion_length": 6,
        "gradient_accumulation_steps": 2,
        "beta": 0.1,
    }
    options |= {"optim": "adamw_torch", "learning_rate": 1e-3, "tuner_type": "lora", "lora_dropout": 0, "top_k": 61}
    # Either token would show one of its own faults.
    run(Model(generation=(("do_sample", True), ("suppress_tokens", (PAD, EOS)))), **options, scale_rewards=sys.argv[1])
