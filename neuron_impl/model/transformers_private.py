"""Every private name of transformers' that this package uses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformers import PretrainedConfig
from transformers.utils import cached_file


@contextmanager
def attention_set_to(implementation: str, model_config: PretrainedConfig) -> Iterator[None]:
    """Only for the length of a call, so that the model stays an ordinary one for callbacks and for saving."""
    before = model_config._attn_implementation
    model_config._attn_implementation = implementation
    try:
        yield
    finally:
        model_config._attn_implementation = before


def model_file_if_any(model_name: str, file_name: str, **hub_options: Any) -> str | None:
    return cached_file(model_name, file_name, _raise_exceptions_for_missing_entries=False, **hub_options)
