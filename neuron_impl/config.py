"""TRL's configs, with the options that static shapes need."""

import os
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any, Literal, cast

import torch
from trl import GRPOConfig, RLOOConfig

from grpo_runtime.options import check_combinations, check_groups
from grpo_runtime.validation import broken_rules, from_json, refuse
from grpo_runtime.vllm.options import check_vllm_options

from .algorithm.losses import LOSS_TYPES
from .options import GENERATION_RULES, OPTION_RULES, NeuronOptions
from .topology import topology_of
from .trl_options import refusals

TrlConfig: Any = object  # Whichever of them follows in a subclass's bases

# With these, TRL would ask the device about its types, set up accelerate's FSDP or Dynamo, and want top_k for vLLM.
HIDDEN_FROM_TRL = {
    **dict.fromkeys(("bf16", "fp16", "bf16_full_eval", "use_vllm", "torch_compile"), False),
    **dict.fromkeys(("tf32", "fsdp", "fsdp_config", "torch_compile_backend", "torch_compile_mode"), None),
}


def option(default: Any, description: str) -> Any:
    return field(default=default, metadata={"help": description})


def switch(description: str) -> Any:
    """True, False, or by default None. `HfArgumentParser` would not take such a flag without a value."""
    return field(default=None, metadata={"help": description, "nargs": "?", "const": True})


@dataclass
class StaticOptions(TrlConfig):
    """Building one touches no device. An option that is not honoured is refused by name."""

    backend: str = option("auto", "'xla', 'compile', 'eager', or 'auto': the fastest here that can run the model.")
    compiler: str = option(
        "inductor", "torch.compile's, for backend='compile'. On TorchNeuron the default is 'neuron'."
    )
    prompt_buckets: list[int] | None = option(None, "The widths that prompts are padded to for sampling.")
    row_buckets: list[int] | None = option(None, "The sizes, in tokens, of the packed rows that are trained on.")
    max_row_tokens: int | None = option(None, "The most tokens in a packed row. Lower it to save memory.")
    logit_chunk_tokens: int = option(256, "The tokens whose logits are held at once.")
    sampling_chunk_tokens: int = option(16, "The tokens sampled between two reads of the device.")
    max_cache_bytes: int | None = option(
        None, "For the KV cache, and for any copy of the weights. By default from free memory, or else 2 GiB."
    )
    bf16: bool | None = switch("Compute in bf16. By default on, unless the device is a CPU.")
    disable_dropout: bool = option(True, "Dropout is always off.")
    experimental: bool = option(False, "Accepted, and not needed.")
    max_prompt_length: int | None = option(None, "Cut longer prompts from the left, but for protected tokens.")
    protected_tokens: list[int] | None = option(None, "The ids of tokens that are never cut from a prompt.")
    activation_offloading: bool = option(False, "Keep activations on the host, or on XLA recompute them.")
    tensor_parallel_size: int = option(1, "The devices that split each layer between them.")
    zero1: bool = option(False, "Shard the optimizer's state over data-parallel replicas (ZeRO-1).")
    spmd_devices: int | None = option(None, "Train on this many XLA devices from one process, by SPMD.")
    vllm_sync: str = option("auto", "Send vLLM the 'adapter', or every weight 'merged'. 'auto' prefers the first.")
    vllm_sync_dir: str | None = option(None, "A folder that the server has at the same path. By default in output_dir.")
    vllm_overlap: bool = option(False, "Sample the next rollout while this one is trained on.")
    vllm_request_timeout: float = option(1200.0, "The seconds to wait for one reply of the server's.")
    vllm_max_gap: float | None = option(None, "The mean gap in log-probs that stops the run. By default measured.")
    dynamic_sampling_tries: int = option(0, "More rollouts, at most, from which to replace groups of equal rewards.")
    reward_timeout: float | None = option(None, "The seconds for one call. Each function then has a forked process.")
    reward_failure: str = option("raise", "Or 'none', to count a call that fails as None for each completion.")
    max_skipped_steps: int = option(3, "The steps in a row that may be skipped for a gradient that is not finite.")
    save_minutes: float | None = option(30.0, "Also save a checkpoint once this long has passed since the last.")
    save_logs: bool | None = switch("Write the log, completions and a plot. By default unless nothing is saved.")
    skip_flat_groups: bool | None = switch(
        "No backward pass for a group of equal rewards. By default on 'eager', and in runs of 20 steps or more."
    )
    try_largest_first: bool = option(True, "Run the largest bucket before step 1, so that a lack of memory shows then.")
    verify_model: bool = option(True, "Check log-probs and a gradient on the device against the model's own.")
    eval_pass_threshold: float = option(1.0, "The least total reward of a completion that passes, for pass@k.")
    xla_replay: bool = option(
        True, "Replay each XLA graph. If false, use plain lazy tensors, which trace at every call."
    )
    capture_graphs: bool = option(True, "On a GPU, replay each step of decoding as a CUDA graph.")
    vllm_python: str | None = option(
        None, "The Python that has vLLM, for a server that the run starts. By default this."
    )
    tool_timeout: float | None = option(
        600.0, "The seconds for one call of a tool, after which the run saves and stops."
    )
    parallel_tools: bool = option(True, "Run each episode's tools in a thread. If false, in turn in the main thread.")

    def __post_init__(self) -> None:
        self.fsdp: Any = as_flag(self.fsdp)
        for name in ("top_p", "repetition_penalty"):  # TRL passes None on to `generate`, where it means off.
            self.__dict__[name] = 1.0 if getattr(self, name) is None else getattr(self, name)
        self.validate()
        micro_batch = self.micro_batch_size
        if self.generation_batch_size is None:
            check_groups(
                micro_batch * (self.steps_per_generation or self.gradient_accumulation_steps), self.num_generations
            )
        elif self.generation_batch_size == micro_batch * (self.steps_per_generation or 0):
            self.generation_batch_size: int | None = None  # A copied config has both, and TRL refuses that.
        given = {name: getattr(self, name) for name in HIDDEN_FROM_TRL}
        self.__dict__.update(HIDDEN_FROM_TRL, distributed_state=None)
        super().__post_init__()
        self.__dict__.update(given)

    @property
    def micro_batch_size(self) -> int:
        """Over all devices."""
        return self.per_device_train_batch_size * self.world_size

    def validate(self) -> None:
        refuse(self.broken_rules() + refusals(self))
        self.check_values()
        if self.fp16 and self.bf16:
            raise ValueError("Both fp16 and bf16 are set. Keep one.")
        if self.backend == "auto" and self.compiler not in ("inductor", "neuron"):
            raise ValueError(f"compiler={self.compiler!r} needs backend='compile', which 'auto' picks only on Neuron.")
        if self.row_buckets and self.max_row_tokens and max(self.row_buckets) > self.max_row_tokens:
            raise ValueError(f"row_buckets={self.row_buckets} goes over max_row_tokens={self.max_row_tokens}.")

    def broken_rules(self) -> list[str]:
        generation = from_json("generation_kwargs", self.generation_kwargs)
        keys = SimpleNamespace(**generation if isinstance(generation, dict) else {})
        return broken_rules(self, OPTION_RULES | {"loss_type": Literal[*LOSS_TYPES]}) + broken_rules(
            keys, GENERATION_RULES
        )

    def check_values(self) -> None:
        refuse(self.broken_rules())
        check_combinations(as_options(self))
        check_vllm_options(as_options(self))

    # In transformers each of these starts accelerate, which claims the XLA device and joins a process group.

    @property
    def device(self) -> torch.device:
        """The host. The trainer's device is `trainer.backend.device`."""
        return torch.device("cpu")

    @property
    def n_gpu(self) -> int:
        return 0

    @property
    def world_size(self) -> int:
        """The data-parallel size. The ranks of a tensor-parallel group count as one."""
        return topology_of(as_options(self)).data_size

    @property
    def process_index(self) -> int:
        return int(os.environ.get("RANK", "0"))

    @property
    def local_process_index(self) -> int:
        return int(os.environ.get("LOCAL_RANK", "0"))


def as_options(config: StaticOptions) -> NeuronOptions:
    """mypy sees none of TRL's fields in a config, and lets any name through. In the protocol it sees them all."""
    return cast(NeuronOptions, config)


def as_flag(fsdp: Any) -> Any:
    """transformers also takes the words of FSDP1."""
    words = set(fsdp.split() if isinstance(fsdp, str) else fsdp) if isinstance(fsdp, str | list) else None
    return fsdp if words is None or words - {"full_shard", "auto_wrap"} else bool(words) or None


@dataclass
class NeuronGRPOConfig(StaticOptions, GRPOConfig):
    """`trl.GRPOConfig`, for `NeuronGRPOTrainer`."""

    algorithm = "grpo"


@dataclass
class NeuronRLOOConfig(StaticOptions, RLOOConfig):
    """`trl.RLOOConfig`, for `NeuronRLOOTrainer`."""

    # A tuple in TRL, of which `HfArgumentParser` cannot make a flag
    reward_clip_range: list[float] | None = option(None, "The least and the most that a reward is clipped to.")

    algorithm = "rloo"
    # Not options: these turn off the parts of the shared objective that RLOO lacks.
    importance_sampling_level, top_entropy_quantile, entropy_coef = "token", 1.0, 0.0
    delta = off_policy_mask_threshold = None
    use_bias_correction_kl = use_adaptive_entropy = vllm_importance_sampling_correction = False
    vllm_importance_sampling_clip_min = vllm_importance_sampling_clip_max = None
