"""OpenRLHF 0.11.2."""

from unittest.mock import MagicMock

import torch
from openrlhf.models import Actor, PolicyLoss
from openrlhf.trainer.ppo_utils.experience import Experience
from openrlhf.trainer.ppo_utils.experience_maker import RemoteExperienceMaker
from openrlhf.trainer.ray.ppo_actor import ActorPPOTrainer

from .tiny import Model, build_model

SEQUENCES, ACTIONS = torch.arange(6, 16).view(2, 5), torch.tensor([[0, 1, 1, 1], [0, 1, 0, 0]]).bool()


def fault_equal_rewards() -> None:
    strategy = MagicMock()
    args = strategy.args
    args.algo.advantage.estimator, args.algo.advantage.gamma, args.rollout.n_samples_per_prompt = "group_norm", 1.0, 8
    args.reward.clip_range = args.reward.overlong_buffer_len = args.reward.stop_properly_penalty_coef = None
    maker = RemoteExperienceMaker(None, None, None, None, MagicMock(value=0.0), strategy, None)
    columns = {"rewards": torch.full((8,), 0.1), "action_mask": torch.ones(8, 1), "kl": torch.zeros(8, 1)}
    (batch,) = maker.compute_advantages_and_returns([Experience(index=list(range(8)), info={}, **columns)])
    assert batch.advantages.abs().min() > 0.8  # Not 0


def fault_dropout() -> None:
    """An on-policy micro-batch. The mock stands for DeepSpeed and the flags."""
    trainer, actor = MagicMock(ema_model=None, aux_loss=False), Actor(build_model(Model().but(attention_dropout=0.3)))
    actor.packing_samples, trainer.actor, trainer.actor_loss_fn = False, actor, PolicyLoss()
    trainer.args.actor.entropy_coef = None
    trainer.args.algo.kl.use_loss = trainer.args.train.dynamic_batch_enable = False
    attention = torch.ones_like(SEQUENCES)
    old = actor.eval()(SEQUENCES, ACTIONS, attention).detach()  # As its experience maker has them taken
    values = {"action_log_probs": old, "advantages": 0 * old}
    batch = Experience(sequences=SEQUENCES, attention_mask=attention, action_mask=ACTIONS, info={}, **values)
    metrics = ActorPPOTrainer.training_step(trainer, batch, 1.0, 0, loss_batch_info={})["metrics"]
    assert abs(metrics["ppo_kl"]) > 1e-3  # Not 0
