"""The flags that XLA's CPU device is opened with."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

XNNPACK = "--xla_cpu_use_xnnpack"
EXTRA_OPTIONS = "--xla_backend_extra_options"


def is_xnnpack_slower() -> bool:
    """XLA gives it the backward pass's products, and it keeps about one core busy where Eigen takes them all.

    Its wider kernels may make up for that under AVX-512, so there XLA's choice stands.
    """
    return torch.backends.cpu.get_cpu_capability() == "AVX2" and len(os.sched_getaffinity(0)) > 1


@contextmanager
def cpu_flags() -> Iterator[None]:
    """XLA reads them once, as its first device is opened. They are then put back, as another XLA may refuse them."""
    given = os.environ.get("XLA_FLAGS", "")
    ours = {EXTRA_OPTIONS: "xla_cpu_disable_loop_unrolling"}  # It saves a third of the time to compile.
    if is_xnnpack_slower():
        ours[XNNPACK] = "false"
    os.environ["XLA_FLAGS"] = " ".join([given, *(f"{flag}={ours[flag]}" for flag in ours if flag not in given)]).strip()
    try:
        yield
    finally:
        os.environ["XLA_FLAGS"] = given
