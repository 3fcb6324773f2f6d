"""Leasing Neuron cores to a run, with the settings that make it comparable with the reference."""

import os
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from ..api.settings import Environment

CASTS = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")


def exact_arithmetic(environment: Mapping[str, str]) -> dict[str, str | None]:
    """No automatic casts, and no stochastic rounding. Other flags of the user's, and their cache, are kept."""
    words = environment.get("NEURON_CC_FLAGS", "").split()
    kept = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if not word.startswith("--auto-cast") and before not in ("--auto-cast", "--auto-cast-type")
    ]
    cache = environment.get("NEURON_COMPILE_CACHE_URL", "/var/tmp/neuron-compile-cache")
    unset = (*CASTS, "NEURON_EXTRACT_GRAPHS_ONLY", "TORCH_NEURONX_COMPILE_ONLY", "NEURON_RT_NUM_CORES")
    return dict.fromkeys(unset) | {
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "1",
        "PJRT_DEVICE": "NEURON",
        "NEURON_CC_FLAGS": " ".join([*kept, "--auto-cast=none"]),
        "NEURON_RT_STOCHASTIC_ROUNDING_EN": "0",
        "NEURON_COMPILE_CACHE_URL": cache,
    }


@contextmanager
def leased(count: int, total: int, locks: Path) -> Iterator[range]:
    """Neighbours that begin at a multiple of `count`. The locks are the kernel's, so a killed worker frees them."""
    if count > total:
        raise ValueError(f"This takes {count} Neuron cores, and the machine has {total}.")
    while True:
        for start in range(0, total - count + 1, count):
            cores = range(start, start + count)
            with ExitStack() as held:
                try:
                    for core in cores:
                        held.enter_context(FileLock(locks / f"core-{core}", timeout=0))
                except Timeout:
                    continue
                yield cores
                return
        time.sleep(0.2)


@contextmanager
def on_leased_cores(count: int, total: int, locks: Path) -> Iterator[Environment]:
    """As under torchrun, each process is shown all the run's cores, and takes that of its local rank."""
    with leased(count, total, locks) as cores:
        variables = exact_arithmetic(os.environ) | {"NEURON_RT_VISIBLE_CORES": ",".join(map(str, cores))}
        if count > 1:
            variables |= {"NEURON_RT_ROOT_COMM_ID": f"127.0.0.1:{free_port()}", "TORCHELASTIC_RUN_ID": "grpo-check"}
        yield variables


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
