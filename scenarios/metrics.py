"""A released import path."""

from .topics.metrics import SCENARIOS

__all__ = ["SCENARIOS"]
