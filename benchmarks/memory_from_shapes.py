"""The peak memory of the eager back end with a GPU's kernels, for a model of Qwen2.5-7B's shape with LoRA in bf16.

The trainer's own code runs on fake tensors, which have shapes and no values, and every live storage is counted. That
leaves out a kernel's workspace, the allocator's gaps and CUDA's context.
"""

import argparse
import weakref
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Qwen2Config, TrainerState

from neuron_impl import NeuronGRPOConfig, kernels
from neuron_impl.backends.eager import EagerBackend
from neuron_impl.config import as_options
from neuron_impl.dry_run.memory import assumed_facts, estimate
from neuron_impl.parallel.layout import Placement, move
from neuron_impl.parallel.process_group import Ranks
from neuron_impl.sampling.cache_sizes import cache_bytes_in
from neuron_impl.sampling.decode import Decoder
from neuron_impl.sampling.scheduler import LocalSampler
from neuron_impl.sampling.slots import SlotPrograms
from neuron_impl.topology import Topology
from neuron_impl.torch_private import FakeTensorMode, TorchDispatchMode, tree_leaves, tree_map_only
from neuron_impl.trainer.build import build_run, build_updater, place_policy
from neuron_impl.types import Trajectory

QWEN = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
QWEN |= {"vocab_size": 152064, "num_hidden_layers": 28}
PROMPT, GROUP, GIB = 512, 8, 1 << 30


@dataclass
class Peaks:
    """In bytes, with the weights and the optimizer's state."""

    row_tokens: int
    backward: int
    sampling: int
    wave: int  # The completions that are sampled at once
    estimate: int  # Of --dry_run


class LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and (storage := tensor.untyped_storage()) not in self.storages:
                self.storages.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def take_peak(self) -> int:
        peak, self.peak = self.peak, self.live
        return peak


def peaks(sizes: dict[str, int], length: int, device_bytes: int, **options: Any) -> Peaks:
    config = as_options(NeuronGRPOConfig(max_completion_length=length, num_generations=GROUP, **options))
    with torch.device("meta"):
        base = AutoModelForCausalLM.from_config(Qwen2Config(**sizes), dtype=torch.bfloat16)
        model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear")).eval()
    facts, estimated = assumed_facts(model, bf16=True), estimate(model, config, PROMPT, bf16=True).peak
    backend, ranks, fake, memory = EagerBackend(use_cpu=True), Ranks(Topology()), FakeTensorMode(), LiveBytes()
    fake.allow_non_fake_inputs = True
    placement = Placement(ranks, backend)
    with fake, memory:
        move(model, lambda _, tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
        policy, _ = place_policy(model, {}, facts, torch.bfloat16, placement, config)
        updater, run = build_updater(policy, facts, config, False), build_run(TrainerState(), policy, [], config)
    completion = Trajectory([0] * PROMPT, [0] * length, [True] * length)
    row = updater.packer.pack([completion] * GROUP).rows[0]  # On the host, which needs the values

    with patch.dict(kernels.BY_DEVICE, cpu=kernels.BY_DEVICE["cuda"]), fake, memory:
        budget = cache_bytes_in(device_bytes - memory.live)
        row.packed = tree_map_only(torch.Tensor, lambda tensor: fake.from_tensor(tensor).clone(), row.packed)
        updater.learner.accumulate(placement.zeros(), row)
        backward = memory.take_peak()
        sampler = LocalSampler(SlotPrograms(Decoder(policy)), ranks, facts, config, (), 1, GROUP, budget)
        sampler.warm_up(PROMPT)
    del run
    return Peaks(len(row.packed.ids_N), backward, memory.peak, sampler.shape_for(PROMPT)[2], estimated)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[4000, 8000, 16000], help="of the completions")
    parser.add_argument("--gib", type=int, default=40, help="the device's memory, which sizes the KV cache")
    options = parser.parse_args()
    print("| Completion | Row | Backward pass, GiB | Sampling, GiB | Sampled at once | `--dry_run`, GiB |")
    print("| --- " * 6 + "|")
    for length in options.lengths:
        found = peaks(QWEN, length, options.gib * GIB)
        cells = f"{found.backward / GIB:.1f} | {found.sampling / GIB:.1f} | {found.wave} | {found.estimate / GIB:.1f}"
        print(f"| {length:,} | {found.row_tokens:,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
