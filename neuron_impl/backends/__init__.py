"""The back ends. Each says how a tensor reaches the device, and how a function of tensors becomes a program."""

from importlib.util import find_spec

import torch

from .base import Backend, NotStaticError, Program
from .eager import EagerBackend

__all__ = ["Backend", "NotStaticError", "Program", "open_backend"]


def open_backend(name: str, use_cpu: bool) -> Backend:
    if name == "auto":
        # torch-xla has no CUDA device, and would leave a GPU idle.
        name = "xla" if find_spec("torch_xla") and not use_cpu and not torch.cuda.is_available() else "eager"
    if name == "eager":
        return EagerBackend(use_cpu)
    if find_spec("torch_xla") is None:
        raise ModuleNotFoundError(
            "backend='xla' needs torch-xla, which is not installed. Install grpo-conformance with its `xla` extra, "
            "or set backend='eager'.",
            name="torch_xla",
        )
    from .xla import XlaBackend

    return XlaBackend(use_cpu)
