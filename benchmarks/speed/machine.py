"""What this machine can do, and the least arithmetic that a work needs."""

import os
import platform
import time
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import GradientCheckpointingLayer

from neuron_impl.kernels import onednn

from .works import GROUP, Plan, Work


def description() -> str:
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return f"{os.cpu_count()} cores of {names[0].partition(': ')[2] if names else platform.processor()}"


def matmul_rate(bf16: bool) -> float:
    """Operations a second, in the best of several products of large square matrices."""
    on_gpu = torch.cuda.is_available()
    size, times = 8192 if on_gpu else 1536, []
    matrix = torch.randn(size, size, dtype=torch.bfloat16 if bf16 else None, device="cuda" if on_gpu else "cpu")
    products: list[Any] = [torch.nn.functional.linear]
    if onednn.is_usable(matrix.device) and not bf16:
        products.append(onednn.Linear.apply)
    for product in products * 12:
        started = time.perf_counter()
        product(matrix, matrix, None)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


def least_operations(work: Work, plan: Plan, model: str) -> float:
    """In the frozen matrices. A pass has each prompt and any shared prefix once, and logits for completions alone."""
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    layers = [module for module in empty.modules() if isinstance(module, GradientCheckpointingLayer)]
    body = sum(weight.numel() for layer in layers for weight in layer.parameters())
    head, has_kl = empty.get_output_embeddings().weight.numel(), bool(work.options.get("beta"))

    def one_pass(groups: list[int]) -> float:
        prompts = fmean(sum(each[n] - plan.shared_prefix for n in groups) for each in plan.prompt_lengths[1:])
        completions = sum(sum(plan.completion_lengths[n * GROUP : (n + 1) * GROUP]) for n in groups)
        return 2 * (body * (plan.shared_prefix + prompts + completions) + head * completions)

    every = list(range(work.prompts))
    with_gradient = [n for n in every if has_kl or len({work.reward(n * GROUP + each) for each in range(GROUP)}) > 1]
    # Sampling, the reference policy, and for each update a forward pass and the gradient of the activations
    return one_pass(every) * (1 + has_kl + work.updates) + one_pass(with_gradient) * work.updates
