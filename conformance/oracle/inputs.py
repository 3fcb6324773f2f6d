"""What the oracle needs for inputs that the core leaves to the full trainers."""

from .trainer import OracleTrainer


class InputsTrainer(OracleTrainer):
    pass
