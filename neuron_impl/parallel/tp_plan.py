"""Which layers tensor parallelism splits, from the plan that transformers keeps in a model's config."""

import re
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper

from grpo_runtime.launch import check_heads

from ..param_names import NameOf, innermost, unwrapped_name

BY_COLUMN, BY_ROW = ("colwise", "colwise_gather_output"), ("rowwise", "rowwise_split_input")
BY_HEAD = "replicated_with_grad_allreduce"  # Replicated, but it sees only this rank's heads


def tensor_plan(model: Any, size: int, name_of: NameOf | None = None) -> dict[torch.nn.Module, str]:
    """Of a LoRA layer, the matrix on the split side is split too, and the other is replicated (arXiv:2311.03285)."""
    if size == 1:
        return {}
    config, name_of = model.config.get_text_config(), name_of or partial(unwrapped_name, model)
    check_heads(config, size)
    unused = dict(config.base_model_tp_plan)
    patterns = {rule: re.compile(r"(.*\.)?" + re.escape(rule).replace(r"\*", r"\d+")) for rule in unused}
    plan: dict[torch.nn.Module, str] = {}
    for path, module in model.named_modules():
        name = name_of(path) if path else None
        rule = next((rule for rule, pattern in patterns.items() if name and pattern.fullmatch(name)), None)
        if rule is None or innermost(module) is not module or isinstance(module, ModulesToSaveWrapper):
            continue
        style = config.base_model_tp_plan[rule]
        unused.pop(rule, None)
        if style in ("replicate", "embedding_rowwise", "embedding_colwise"):
            continue
        if style == BY_HEAD or (style in (*BY_COLUMN, *BY_ROW) and type(module) is torch.nn.Linear):
            plan[module] = style
        elif isinstance(module, LoraLinear) and not module.lora_variant and style in (*BY_COLUMN, *BY_ROW):
            plan |= dict.fromkeys((module.lora_B if style in BY_COLUMN else module.lora_A).values(), style)
        elif not isinstance(module, torch.nn.ModuleDict):
            kind = "an adapter other than plain LoRA" if isinstance(module, BaseTunerLayer) else f"split {style}"
            raise ValueError(f"tensor_parallel_size={size} is not supported for {name}, which is {kind}. Use FSDP.")
    names = [name_of(path) or "" for path, _ in model.named_parameters()]
    if bare := [rule for rule in unused if any(map(patterns[rule].fullmatch, names))]:
        raise ValueError(f"tensor_parallel_size={size} is not supported for {bare[0]}, which is not a layer. Use FSDP.")
    if not plan:
        raise ValueError(f"tensor_parallel_size={size} would split nothing: the model's plan names none of its layers.")
    return plan


def split_axes(plan: dict[torch.nn.Module, str]) -> dict[torch.Tensor, int]:
    """The axis of each weight that is split."""
    return {
        weight: int(style in BY_ROW)
        for module, style in plan.items()
        for weight in module.parameters()
        if style in BY_COLUMN or (style in BY_ROW and weight.ndim == 2)
    }
