"""Sampling from a stock vLLM server, and keeping it on the policy's weights. There is no maths of GRPO in here."""

from grpo_runtime.vllm.client import EngineError
from grpo_runtime.vllm.options import check_correction, check_vllm_options, warn_of_extremes
from grpo_runtime.vllm.protocol import Completion, sampling_requests
from grpo_runtime.vllm.rank_zero import RankZero as FirstRank
from grpo_runtime.vllm.weight_sync import VllmSampler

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
