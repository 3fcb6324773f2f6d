"""The suite's tiny models, for a script that wants one."""

from .fixtures.models import build_model, build_tokenizer, saved_model

__all__ = ["build_model", "build_tokenizer", "saved_model"]
