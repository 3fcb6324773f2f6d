"""Giving each run Neuron cores of its own, with the settings that make it comparable with the reference."""

import os
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..api.settings import CORES_VARIABLE

CASTS = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")


def settings(environment: Mapping[str, str]) -> dict[str, str | None]:
    """No automatic casts, and no stochastic rounding. Other flags of the user's, and their cache, are kept."""
    words = environment.get("NEURON_CC_FLAGS", "").split()
    kept = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if not word.startswith("--auto-cast") and before not in ("--auto-cast", "--auto-cast-type")
    ]
    cache = environment.get("NEURON_COMPILE_CACHE_URL", "/var/tmp/neuron-compile-cache")
    return dict.fromkeys((*CASTS, "NEURON_EXTRACT_GRAPHS_ONLY", "NEURON_RT_NUM_CORES")) | {
        "PJRT_DEVICE": "NEURON",
        "NEURON_CC_FLAGS": " ".join([*kept, "--auto-cast=none"]),
        "NEURON_RT_STOCHASTIC_ROUNDING_EN": "0",
        "NEURON_COMPILE_CACHE_URL": cache,
    }


@contextmanager
def leased(count: int, total: int, locks: Path) -> Iterator[range]:
    """Neighbours that begin at a multiple of `count`. The locks are the kernel's, so a killed worker frees its own."""
    import fcntl

    if count > total:
        raise ValueError(f"This takes {count} Neuron cores, and the machine has {total}.")
    while True:
        for start in range(0, total - count + 1, count):
            with ExitStack() as held:
                try:
                    for core in range(start, start + count):
                        file = held.enter_context((locks / f"core-{core}").open("w"))
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                yield range(start, start + count)
                return
        time.sleep(0.2)


@contextmanager
def on_own_cores(
    environments: Sequence[Mapping[str, str | None]], locks: Path
) -> Iterator[list[dict[str, str | None]]]:
    """As under torchrun, each process is shown all the run's cores, and torch-xla takes that of its local rank."""
    with leased(len(environments), int(os.environ[CORES_VARIABLE]), locks) as cores:
        shared = settings(os.environ) | {"NEURON_RT_VISIBLE_CORES": ",".join(map(str, cores))}
        if len(cores) > 1:
            with socket.create_server(("127.0.0.1", 0)) as free:
                shared["NEURON_RT_ROOT_COMM_ID"] = f"127.0.0.1:{free.getsockname()[1]}"
            shared["TORCHELASTIC_RUN_ID"] = "grpo-check"
        yield [{**own, **shared} for own in environments]
