"""What the suite asks of TorchNeuron, or of its stand-in."""

from importlib import import_module


def fallback_operators() -> list[str]:
    """By its own count, since the process began."""
    return sorted(set(import_module("torch_neuronx").get_fallback_ops()))
