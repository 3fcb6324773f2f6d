"""The trainer that a script builds. `api` is what the script sees, `build` makes its parts, and `loop` runs them."""

from .api import NeuronGRPOTrainer, NeuronRLOOTrainer

__all__ = ["NeuronGRPOTrainer", "NeuronRLOOTrainer"]
