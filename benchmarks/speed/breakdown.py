"""Where a step of the eager back end goes on an x86 CPU, in fp32. Each work's second step is timed."""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

from .works import MODEL, WORKS, Work, with_its_data

SAMPLING = {
    "Preparing weights": ["model.linear_layers.LinearLayers.for_decoding"],
    "Prefill": ["sampling.decode.prefill_packed"],
    "Decoding: products": ["model.linear_layers.onednn_linear"],
    "Decoding: attention": ["sampling.kv_cache.DecodeLayout.attend", "sampling.slot_layout.SlotLayout.attend"],
    "Decoding: the draw": ["sampling.decode.drawn", "sampling.slots.drawn", "sampling.turns.drawn"],
}
UPDATE = {"Update: products": ["kernels.onednn.onednn_linear"]}


class Stopwatch:
    """A part that runs inside another counts for the outer one."""

    def __init__(self) -> None:
        self.seconds, self.is_running = defaultdict[str, float](float), False

    def timed(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if self.is_running:
                return function(*args, **kwargs)
            self.is_running, started = True, time.perf_counter()
            result = function(*args, **kwargs)
            self.seconds[part] += time.perf_counter() - started
            self.is_running = False
            return result

        return call


def seconds_by_part(work: Work, model: str) -> dict[str, float]:
    from .sides import Side

    watch, found, started = Stopwatch(), dict[str, float](), time.perf_counter()

    def with_the_rest(parts: dict[str, list[str]], rest: str, seconds: float) -> dict[str, float]:
        timed = {part: watch.seconds.pop(part, 0.0) for part in parts}
        return timed | {rest: seconds - sum(timed.values())}

    def after_rollout(log: dict[str, float]) -> None:
        nonlocal started
        update_seconds = time.perf_counter() - started - side.sampling_seconds
        found.update(with_the_rest(SAMPLING, "Decoding: the rest", side.sampling_seconds))
        found.update(with_the_rest(UPDATE, "Update: the rest", update_seconds))
        side.sampling_seconds, started = 0.0, time.perf_counter()

    with ExitStack() as stack:
        for part, names in (SAMPLING | UPDATE).items():
            for name in (f"neuron_impl.{each}" for each in names):
                stack.enter_context(patch(name, watch.timed(part, resolve_name(name))))
        options = {"output_dir": stack.enter_context(tempfile.TemporaryDirectory()), "use_cpu": True}
        side = Side(work, model, work.config(2, bf16=False) | options, 2, after_rollout)
        side.static("eager", verify_model=False)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.breakdown", description=__doc__)
    parser.add_argument("works", nargs="+", choices=WORKS)
    parser.add_argument("--model", default=MODEL, help="a name or a folder; default: %(default)s")
    parser.add_argument("--gsm8k", metavar="FILE", help="JSON lines with a `question`, for rlvr; default: the Hub's")
    options = parser.parse_args()
    os.environ |= {"USE_TORCH_XLA": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    works = [with_its_data(WORKS[name], options.gsm8k) for name in options.works]
    columns = [seconds_by_part(work, options.model) for work in works]
    print(f"| Seconds | {' | '.join(options.works)} |\n|{' --- |' * (len(works) + 1)}")
    for part in columns[0]:
        print(f"| {part} | {' | '.join(f'{each[part]:.1f}' for each in columns)} |")


if __name__ == "__main__":
    main()
