"""A process for each side, which does one rollout and its updates when asked, and is idle otherwise."""

import ctypes
import multiprocessing
import os
import resource
import subprocess
import tempfile
import time
import warnings
from dataclasses import dataclass
from importlib import import_module
from multiprocessing.connection import Connection
from typing import Any

from .works import Work

Options = dict[str, Any]
MODULES = {
    "trl": "trl.trainer.grpo_trainer",
    "reference": "reference",
    "unsloth": "conformance.subjects.peers.unsloth.shims",
}


@dataclass
class Round:
    """One rollout, with its updates."""

    seconds: float
    sampling_seconds: float
    sampled_lengths: list[int]
    trained_tokens: int  # By the trainer's own count, with the prompts
    peak_bytes: int  # Since the process started
    compiles: int  # The same


class SideProcess:
    def __init__(
        self,
        side: str,
        work: Work,
        model: str,
        rollouts: int,
        bf16: bool,
        static_options: Options,
        python: str,
        warms_up: bool,
    ) -> None:
        self.side, self.warms_up, (self.pipe, theirs) = side, warms_up, multiprocessing.Pipe()
        self.folder = tempfile.TemporaryDirectory()  # Removed from here, as the process is killed
        command = f"from {__name__} import main; main({theirs.fileno()})"
        self.process = subprocess.Popen([python, "-c", command], pass_fds=[theirs.fileno()])
        theirs.close()
        options = work.config(rollouts, bf16) | {"output_dir": self.folder.name}
        self.pipe.send((side, work, model, rollouts, options, static_options, warms_up))

    def wait_for_imports(self) -> None:
        self.ask("import")

    def next_round(self) -> Round:
        return self.ask("go")

    def ask(self, message: str) -> Any:
        try:
            self.pipe.send(message)
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            raise SystemExit(f"The side {self.side!r} ended early. If it says nothing, memory ran out.") from None

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.folder.cleanup()


def main(descriptor: int) -> None:
    pipe = Connection(descriptor)
    serve(pipe, *pipe.recv())


def serve(
    pipe: Connection,
    name: str,
    work: Work,
    model: str,
    rollouts: int,
    options: Options,
    static_options: Options,
    warms_up: bool,
) -> None:
    os.environ |= {"USE_TORCH_XLA": "0", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]  # TRL takes one.
    warnings.simplefilter("ignore")
    import torch

    kind = name.partition("-")[0]
    import_module(MODULES.get(kind, "neuron_impl.trainer"))
    from .sides import Side, compiles_so_far

    tokens, started, on_gpu = 0, 0.0, torch.cuda.is_available()

    def after_rollout(log: dict[str, float]) -> None:
        nonlocal tokens, started
        if on_gpu:
            torch.cuda.synchronize()
        seconds, total = time.perf_counter() - started, int(log["num_tokens"])
        peak = torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
        if kind in MODULES:  # Or they would not all fit one machine.
            ctypes.CDLL(None).malloc_trim(0)
        pipe.send(Round(seconds, side.sampling_seconds, side.lengths, total - tokens, peak, compiles_so_far(name)))
        pipe.recv()
        side.sampling_seconds, tokens, started = 0.0, total, time.perf_counter()

    def on_train_begin() -> None:
        nonlocal started
        started = started if warms_up else time.perf_counter()

    pipe.recv()
    pipe.send("imported")
    pipe.recv()
    started = time.perf_counter()  # So the first round has the loading, the checks and the compiling.
    side = Side(
        work, model, options | {"use_cpu": not on_gpu}, rollouts, after_rollout, int(not warms_up), on_train_begin
    )
    getattr(side, name.replace("-", "_"))() if kind in MODULES else side.static(name, **static_options)
