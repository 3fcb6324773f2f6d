"""GRPO with static shapes, for Trainium and GPUs. A TRL script moves over by changing its import."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from grpo_runtime.terminal import hide_xla_default

if TYPE_CHECKING:
    from grpo_runtime.vllm.client import EngineError
    from grpo_runtime.vllm.protocol import Completion

    from .config import NeuronGRPOConfig, NeuronRLOOConfig
    from .rollout.truncation import truncate_with_protected_tokens
    from .trainer import NeuronGRPOTrainer, NeuronRLOOTrainer

__all__ = [
    "Completion",
    "EngineError",
    "NeuronGRPOConfig",
    "NeuronGRPOTrainer",
    "NeuronRLOOConfig",
    "NeuronRLOOTrainer",
    "truncate_with_protected_tokens",
]

hide_xla_default()


def __getattr__(name: str) -> Any:
    # Lazy, so that `neuron_impl.ops` and the like load without TRL.
    if name not in __all__:
        raise AttributeError(f"module 'neuron_impl' has no attribute {name!r}")
    if name == "truncate_with_protected_tokens":
        return getattr(import_module(".rollout.truncation", __name__), name)
    if name in ("Completion", "EngineError"):
        return getattr(import_module("grpo_runtime.vllm"), name)
    if find_spec("trl") is None:
        raise ModuleNotFoundError(
            f"{name} needs TRL, which is not installed. Install grpo-conformance with its `xla` or `neuron` extra.",
            name="trl",
        )
    return getattr(import_module(".config" if name.endswith("Config") else ".trainer", __name__), name)
