"""GRPO in plain eager PyTorch, to read and to fork. Start at `trainer.py`.

The files in this folder are the whole algorithm, and need only torch, transformers and peft. `extras/` wraps their
`Trainer` as `GRPOTrainer`, which adds FSDP, vLLM, offloading and checkpoints, and is loaded when it is asked for.

A tensor's name ends in its axes: B completions, P prompts, G completions per prompt, T completion tokens,
L all tokens, V vocabulary, F reward functions.
"""

from typing import TYPE_CHECKING

from . import _lazy
from .config import Config
from .trainer import Trainer

if TYPE_CHECKING:
    from .extras.public import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer  # noqa: F401

__getattr__ = _lazy.install(__name__)
__all__ = ["Config", "Trainer", *_lazy.exported()]
