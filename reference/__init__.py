"""GRPO in plain eager PyTorch, to read and to fork.

Read `advantages`, `losses`, `objective`, `sampling` and `trainer`, in that order. A tensor's name ends in its axes:
B completions, P prompts, G completions per prompt, T completion tokens, L all tokens, V vocabulary, F reward functions.
"""

from grpo_runtime.vllm.client import EngineError
from grpo_runtime.vllm.protocol import Completion

from .rloo import RLOOTrainer
from .settings import GRPOConfig, RLOOConfig
from .trainer import GRPOTrainer
from .truncation import truncate_with_protected_tokens

__all__ = [
    "Completion",
    "EngineError",
    "GRPOConfig",
    "GRPOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "truncate_with_protected_tokens",
]
