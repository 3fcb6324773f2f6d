"""Sampling from a stock vLLM server, and keeping it on the policy's weights."""

from .client import EngineError
from .protocol import Completion

__all__ = ["Completion", "EngineError"]
