"""The private names of TRL's and torch's that the benchmark uses."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

import torch


def wrap_trl_sampling(trainer: Any, wrapper: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    trainer._generate = wrapper(trainer._generate)


def trl_logits_as_on_a_gpu() -> AbstractContextManager[Any]:
    """For completion tokens alone. No option of TRL's gives that on a CPU."""
    return patch("trl.trainer.utils._use_triton", return_value=True)


def dynamo_graph_count() -> int:
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]
