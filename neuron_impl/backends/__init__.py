"""The back ends. Each says how a tensor reaches the device, and how a function of tensors becomes a program."""

import os
from importlib.util import find_spec

from .base import Backend, NotStaticError, Program
from .eager import EagerBackend

__all__ = ["Backend", "NotStaticError", "Program", "open_backend"]


def open_backend(name: str, use_cpu: bool) -> Backend:
    if name == "auto":
        # Having torch-xla installed does not mean that an XLA device is wanted: on a CPU, it only adds compiles.
        xla_wanted = os.environ.get("PJRT_DEVICE") or find_spec("libneuronxla") or find_spec("libtpu")
        name = "xla" if xla_wanted and find_spec("torch_xla") and not use_cpu else "eager"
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
