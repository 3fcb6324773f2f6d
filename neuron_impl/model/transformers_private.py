"""Every private name of transformers' that this package uses."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import Module
from transformers import PretrainedConfig
from transformers.utils import cached_file

from ..torch_private import attribute_set_to


@contextmanager
def attention_set_to(implementation: str, model_config: PretrainedConfig) -> Iterator[None]:
    """Only for the length of a call, so that the model stays an ordinary one for callbacks and for saving."""
    before = model_config._attn_implementation
    model_config._attn_implementation = implementation
    try:
        yield
    finally:
        model_config._attn_implementation = before


def experts_set_to(implementation: str, model_config: PretrainedConfig) -> AbstractContextManager[None]:
    return attribute_set_to(model_config.get_text_config(), "_experts_implementation_internal", implementation)


def gated(experts: Any, gate_and_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_and_up)


@contextmanager
def eager_attention_wrapped(wrapper: Callable[..., Any], model: Module) -> Iterator[None]:
    """`wrapper` takes the function that a model's file defines for eager attention, and then its arguments."""
    with ExitStack() as stack:
        for file in {sys.modules.get(type(module).__module__) for module in model.modules()}:
            if eager := getattr(file, "eager_attention_forward", None):
                stack.enter_context(attribute_set_to(file, "eager_attention_forward", partial(wrapper, eager)))
        yield


def model_file_if_any(model_name: str, file_name: str, **hub_options: Any) -> str | None:
    return cached_file(model_name, file_name, _raise_exceptions_for_missing_entries=False, **hub_options)
