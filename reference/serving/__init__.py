"""Sampling from a stock vLLM server, and keeping it on the policy's weights. There is no maths of GRPO in here."""

from .client import EngineError
from .completions import Completion, sampling_requests
from .options import check_correction, check_vllm_options, warn_of_extremes
from .ranks import FirstRank
from .sampler import VllmSampler

__all__ = [
    "Completion",
    "EngineError",
    "FirstRank",
    "VllmSampler",
    "check_correction",
    "check_vllm_options",
    "sampling_requests",
    "warn_of_extremes",
]
