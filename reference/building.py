"""Building the model, the optimizer and the schedule."""

import math
import os
from typing import Any
from unittest.mock import patch

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, get_scheduler

from grpo_runtime.launch import check_not_distributed

from .extras.param_names import inside
from .settings import TrainingConfig


def build_model(model: Any, peft_config: Any) -> Any:
    if isinstance(model, str):
        with patch.dict(os.environ, FSDP_CPU_RAM_EFFICIENT_LOADING="false"):  # Or only rank 0 would get weights
            model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    check_not_distributed(model)
    model = inside(model)
    if peft_config is not None:
        if hasattr(model, "peft_config"):
            raise ValueError("The model already has an adapter. Drop peft_config to train it, or merge it first.")
        model = get_peft_model(model, peft_config)
    if not any(weight.requires_grad for weight in model.parameters()):
        raise ValueError("The model has no trainable weights. Load an adapter with is_trainable=True.")
    if any(weight.requires_grad and weight.element_size() < 4 for weight in model.parameters()):
        model.float()  # A step of 1e-6 is below the spacing of 16-bit weights, and would be lost.
    # With dropout, two passes over the same tokens differ, and the ratio and the KL measure noise.
    return model.eval()


def build_optimizer(weights: list[torch.nn.Parameter], config: TrainingConfig) -> torch.optim.Optimizer:
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},  # Biases and norms
    ]
    # One tensor at a time, since those of a sharded model are not all on one mesh.
    if config.optim == "sgd":
        return torch.optim.SGD(groups, config.learning_rate, foreach=False)
    betas = config.adam_beta1, config.adam_beta2
    return torch.optim.AdamW(groups, config.learning_rate, betas, config.adam_epsilon, foreach=False)


def count_steps(rollouts_per_epoch: int, config: TrainingConfig) -> int:
    micro_batches = rollouts_per_epoch * config.micro_batches_per_rollout * config.num_iterations
    return math.ceil(config.num_train_epochs * math.ceil(micro_batches / config.gradient_accumulation_steps))


def build_schedule(optimizer: torch.optim.Optimizer, steps: int, config: TrainingConfig) -> Any:
    warmup = int(config.warmup_steps) if config.warmup_steps >= 1 else math.ceil(config.warmup_steps * steps)
    return get_scheduler(config.lr_scheduler_type, optimizer, warmup, steps, config.lr_scheduler_kwargs)
