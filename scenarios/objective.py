"""A released import path."""

from .topics.objective import SCENARIOS

__all__ = ["SCENARIOS"]
