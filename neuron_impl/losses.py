"""What a script needs to add a loss type."""

from .algorithm.losses import (
    DIVISORS,
    LOSS_TYPES,
    RLOO,
    Counts,
    LossType,
    Numbers,
    Slots,
    cispo,
    clip,
    clipped,
    loss_of,
    loss_type,
    rloo,
    sapo,
    token_weights,
    vespo,
)

__all__ = [
    "DIVISORS",
    "LOSS_TYPES",
    "RLOO",
    "Counts",
    "LossType",
    "Numbers",
    "Slots",
    "cispo",
    "clip",
    "clipped",
    "loss_of",
    "loss_type",
    "rloo",
    "sapo",
    "token_weights",
    "vespo",
]
