"""The trainer that a script builds."""

from .loop import NeuronGRPOTrainer, NeuronRLOOTrainer

__all__ = ["NeuronGRPOTrainer", "NeuronRLOOTrainer"]
