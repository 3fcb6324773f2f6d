"""GRPO with static shapes, for XLA devices. A TRL script moves over by changing its import."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from reference.serving import Completion, EngineError

    from .config import NeuronGRPOConfig, NeuronRLOOConfig
    from .trainer import NeuronGRPOTrainer, NeuronRLOOTrainer
    from .truncation import truncate_with_protected_tokens

__all__ = [
    "Completion",
    "EngineError",
    "NeuronGRPOConfig",
    "NeuronGRPOTrainer",
    "NeuronRLOOConfig",
    "NeuronRLOOTrainer",
    "truncate_with_protected_tokens",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that `neuron_impl.ops` and the like load without TRL.
    if name not in __all__:
        raise AttributeError(f"module 'neuron_impl' has no attribute {name!r}")
    if name == "truncate_with_protected_tokens":
        return getattr(import_module(".truncation", __name__), name)
    if name in ("Completion", "EngineError"):
        return getattr(import_module("reference.serving"), name)
    if find_spec("trl") is None:
        raise ModuleNotFoundError(
            f"{name} needs TRL, which is not installed. Install grpo-conformance with its `xla` or `neuron` extra.",
            name="trl",
        )
    return getattr(import_module(".config" if name.endswith("Config") else ".trainer", __name__), name)
