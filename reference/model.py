"""Building the model, its optimizer and the learning-rate schedule."""

import math

import torch
from peft import PeftConfig, get_peft_model
from torch.optim.lr_scheduler import LRScheduler
from transformers import AutoModelForCausalLM, PreTrainedModel, get_scheduler

from .config import BaseConfig


def build_model(model: str | PreTrainedModel, peft_config: PeftConfig | None) -> PreTrainedModel:
    if isinstance(model, str):
        model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    if peft_config is not None:
        model = get_peft_model(model, peft_config)
    if any(getattr(each, "alora_invocation_tokens", None) for each in getattr(model, "peft_config", {}).values()):
        raise ValueError("Activated LoRA is not supported: with alora_invocation_tokens, a model is not causal.")
    # A step of 1e-6 is below the spacing of 16-bit weights, and a token's gradient underflows in fp16 activations.
    if any(each.dtype == torch.half or (each.requires_grad and each.itemsize < 4) for each in model.parameters()):
        model.float()
    # With dropout, two passes over the same tokens differ, and the ratio and the KL measure noise.
    return model.eval()


def to_device(model: torch.nn.Module, device: torch.device | None) -> None:
    """On a device that is not built into PyTorch, `to` makes new weights, and unties the head from the embeddings."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    names = {weight: name for name, weight in model.named_parameters()}
    model.to(device)
    for name, weight in weights.items():
        owner, _, key = name.rpartition(".")
        if names[weight] != name:
            setattr(model.get_submodule(owner), key, model.get_parameter(names[weight]))


def build_optimizer(weights: list[torch.nn.Parameter], config: BaseConfig) -> torch.optim.Optimizer:
    groups = [
        {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},  # Biases and norms
    ]
    if config.decay_all_weights:
        groups[1]["weight_decay"] = config.weight_decay
    # One tensor at a time, since those of a sharded model are not all on one mesh.
    if config.optim == "sgd":
        return torch.optim.SGD(groups, config.learning_rate, foreach=False)
    betas = config.adam_beta1, config.adam_beta2
    return torch.optim.AdamW(groups, config.learning_rate, betas, config.adam_epsilon, foreach=False)


def count_steps(rows: int, config: BaseConfig) -> int:
    micro_batches = rows // config.prompts_per_rollout * config.micro_batches_per_rollout * config.num_iterations
    return math.ceil(config.num_train_epochs * math.ceil(micro_batches / config.gradient_accumulation_steps))


def build_schedule(optimizer: torch.optim.Optimizer, steps: int, config: BaseConfig) -> LRScheduler:
    warmup = int(config.warmup_steps) if config.warmup_steps >= 1 else math.ceil(config.warmup_steps * steps)
    return get_scheduler(config.lr_scheduler_type, optimizer, warmup, steps, config.lr_scheduler_kwargs)
