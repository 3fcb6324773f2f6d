"""verl 0.9.1. Its real Ray is not imported."""

from types import SimpleNamespace
from typing import Any

import numpy
import peft
import torch
from hydra import compose, initialize_config_module
from verl.models.transformers.monkey_patch import apply_monkey_patch
from verl.trainer.ppo import core_algos
from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_weights
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.fsdp_utils import apply_fsdp2
from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

from conformance.subjects.peers.base import join_process_group

from .tiny import FAMILIES, Model, build_model, error_of


def engine_of(module: Any, **attributes: Any) -> Any:
    """Without the constructor, which needs a GPU."""
    engine = object.__new__(FSDPEngine)
    vars(engine).update(module=module, ulysses_parallel_group=None, _qat_enabled=False, **attributes)
    engine.engine_config, engine.optimizer = SimpleNamespace(fsdp_size=1), torch.optim.SGD(module.parameters(), 1.0)
    return engine


def fault_equal_rewards() -> None:
    rewards, mask = torch.full((7, 1), 0.7), torch.ones(7, 1)
    advantages, _ = core_algos.compute_grpo_outcome_advantage(rewards, mask, numpy.zeros(7))
    assert advantages.abs().min() > 0.01  # Not 0


def fault_dr_grpo_scale() -> None:
    """The mask is as wide as the micro-batch's longest completion."""

    def loss(width: int) -> torch.Tensor:
        mask = (torch.arange(width) < 2)[None].float()
        return core_algos.agg_loss(torch.ones(1, width), mask, "seq-mean-token-sum-norm", loss_scale_factor=None)

    assert loss(2) == 4 * loss(8)


def fault_grad_clip() -> None:
    overrides = ["grad_clip=0.5", "ppo_micro_batch_size_per_gpu=1"]
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("ppo_trainer", [f"actor_rollout_ref.actor.{each}" for each in overrides])
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight.grad = torch.full((1, 1), 10.0)
    engine_of(layer, optimizer_config=omega_conf_to_dataclass(config.actor_rollout_ref.actor).optim).optimizer_step()
    assert layer.weight.grad > 0.99  # Not 0.5


def fault_dropout() -> None:
    """It takes the old log-probs in `eval_mode`, and the new in `train_mode`."""
    engine, ids = engine_of(build_model(Model().but(attention_dropout=0.1))), torch.arange(6, 20)[None]
    engine._is_offload_param = engine._is_offload_optimizer = False
    with engine.eval_mode(disable_auto_offload=True):
        old = engine.module(ids).logits
    with engine.train_mode(disable_auto_offload=True):
        assert (engine.module(ids).logits - old).abs().max() > 0.1


def fault_packing() -> None:
    """With use_remove_padding, the engine gives the model one row, and positions that start again."""
    model = build_model(FAMILIES["lfm2"])
    apply_monkey_patch(model, use_remove_padding=True)
    packed = model(torch.tensor([[7, 8, 9, 10]]), position_ids=torch.tensor([[0, 1, 0, 1]]), use_cache=False).logits
    assert (packed[:, 2:] - model(torch.tensor([[9, 10]])).logits).abs().max() > 0.1


def fault_gpt2() -> None:
    assert "num_key_value_heads" in error_of(lambda: apply_monkey_patch(build_model(Model("gpt2"))))


def fault_lora_on_embeddings() -> None:
    join_process_group()
    model = peft.get_peft_model(build_model(Model()), peft.LoraConfig(target_modules=["embed_tokens"]))
    assert "layout differs" in error_of(lambda: apply_fsdp2(model, {}, {}))


def fault_all_masked() -> None:
    log_ratios, mask = torch.ones(2, 4), torch.ones(2, 4)
    assert "division by zero" in error_of(
        lambda: compute_rollout_correction_weights(log_ratios, mask, "sequence", "0.5_2")
    )
