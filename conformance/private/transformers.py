"""The private attributes of a transformers config."""

from typing import Any

SAVE_CHECKPOINT = "_save_checkpoint"  # Of Trainer


def attention_of(config: Any) -> str:
    return str(config._attn_implementation)


def revision_of(config: Any) -> str | None:
    return getattr(config, "_commit_hash", None)
