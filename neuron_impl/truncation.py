"""A released import path."""

from .rollout.truncation import truncate_with_protected_tokens

__all__ = ["truncate_with_protected_tokens"]
