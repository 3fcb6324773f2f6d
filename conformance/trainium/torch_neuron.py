"""What the suite asks of TorchNeuron, or of its stand-in."""

import os
from importlib import import_module

COMPILE_ONLY = "TORCH_NEURONX_COMPILE_ONLY"


def compiles_only() -> bool:
    return os.environ.get(COMPILE_ONLY) == "1"


def fallback_operators() -> list[str]:
    """By its own count, since the process began."""
    return sorted(set(import_module("torch_neuronx").get_fallback_ops()))
