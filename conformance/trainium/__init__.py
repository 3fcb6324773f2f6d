"""Catching Trainium's failures without one, and running the catalogue on one. Importing this loads no torch."""

from .rules import Violation, violations
from .watching import Watch, enable, watch_xla

__all__ = ["Violation", "Watch", "enable", "violations", "watch_xla"]
