"""OpenRLHF 0.11.2."""

from typing import Any
from unittest.mock import MagicMock

import torch
from openrlhf.models import Actor, PolicyLoss
from openrlhf.trainer.ppo_utils.experience import Experience
from openrlhf.trainer.ppo_utils.experience_maker import RemoteExperienceMaker
from openrlhf.trainer.ray.ppo_actor import ActorPPOTrainer

from .tiny import Model, build_model

SEQUENCES, ACTIONS = torch.arange(6, 16).view(2, 5), torch.tensor([[0, 1, 1, 1], [0, 1, 0, 0]]).bool()


def training_step(model: Model, average: str, reference_gaps: Any = 0.0) -> dict[str, Any]:
    """The metrics of an on-policy micro-batch with no advantage. The mock stands for DeepSpeed and the flags."""
    trainer, actor = MagicMock(ema_model=None, aux_loss=False), Actor(build_model(model))
    actor.packing_samples, trainer.actor = False, actor
    trainer.actor_loss_fn, trainer.args.actor.entropy_coef = PolicyLoss(token_level_loss=average == "token-mean"), None
    trainer.args.actor.loss_agg_mode, trainer.args.train.dynamic_batch_enable = average, False
    kl = trainer.args.algo.kl
    kl.use_loss, kl.init_coef, kl.estimator, kl.unbiased_gradient = True, 1.0, "k1", False
    attention = torch.ones_like(SEQUENCES)
    old = actor.eval()(SEQUENCES, ACTIONS, attention).detach()  # As its experience maker has them taken
    values = {"action_log_probs": old, "base_action_log_probs": old - reference_gaps, "advantages": 0 * old}
    batch = Experience(sequences=SEQUENCES, attention_mask=attention, action_mask=ACTIONS, info={}, **values)
    return ActorPPOTrainer.training_step(trainer, batch, 1.0, 0, loss_batch_info={})["metrics"]


def fault_equal_rewards() -> None:
    strategy = MagicMock()
    args = strategy.args
    args.algo.advantage.estimator, args.algo.advantage.gamma, args.rollout.n_samples_per_prompt = "group_norm", 1.0, 8
    args.reward.clip_range = args.reward.overlong_buffer_len = args.reward.stop_properly_penalty_coef = None
    maker = RemoteExperienceMaker(None, None, None, None, MagicMock(value=0.0), strategy, None)
    columns = {"rewards": torch.full((8,), 0.1), "action_mask": torch.ones(8, 1), "kl": torch.zeros(8, 1)}
    (batch,) = maker.compute_advantages_and_returns([Experience(index=list(range(8)), info={}, **columns)])
    assert batch.advantages.abs().min() > 0.8  # Not 0


def fault_kl_average() -> None:
    """Three tokens have a KL of 1 and one has 0, in two sequences."""
    metrics = training_step(Model(), "seq-mean-token-mean", torch.tensor([[1.0], [0.0]]))
    assert abs(metrics["kl"] - 0.75) < 1e-4  # Not 0.5


def fault_dropout() -> None:
    assert abs(training_step(Model().but(attention_dropout=0.3), "token-mean")["ppo_kl"]) > 1e-3  # Not 0
