"""A real vLLM server on loopback. Only the standard library is used, so that nox can import this."""

import os
import signal
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from .gpu import has_gpu

LAUNCHER = "vllm.entrypoints.launchers.api_server.entry"  # What `vllm serve` runs for one API server
NEEDED, FOR_ADAPTERS = {"VLLM_SERVER_DEV_MODE": "1"}, {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
SMALL = {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
# Even with --enforce-eager the sampler is compiled at the first request, which takes longer than the scenarios do.
UNCOMPILED = {"TORCHDYNAMO_DISABLE": "1"}
FLAGS = ("--logprobs-mode=processed_logprobs", "--enforce-eager")
# It would take 92% of a GPU that a trainer may share, and its attention would round fp32 to TF32.
GPU_FLAGS, GPU_VARIABLES = ("--gpu-memory-utilization=0.2",), {"TRITON_F32_DEFAULT": "ieee"}
START_SECONDS = 600


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@dataclass
class Server:
    python: str  # Of an environment that has vLLM
    model: str
    log: Path
    flags: tuple[str, ...] = ("--dtype=float32",)
    threads: int = 1
    port: int = field(default_factory=free_port)
    for_speed: bool = False  # With vLLM's own defaults, and not the settings that a trainer and a quick start need
    takes_adapters: bool = True  # On a GPU, only with a dtype of 16 bits

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def __enter__(self) -> "Server":
        self.log.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        # `vllm serve` looks for a distribution named vllm, which a rebuild is not.
        command = [self.python, "-m", LAUNCHER, "--model", self.model]
        command += ["--host=127.0.0.1", f"--port={self.port}"]
        flags: tuple[str, ...]
        flags, defaults = ((), SMALL) if self.for_speed else (FLAGS, SMALL | UNCOMPILED)
        if self.takes_adapters and not self.for_speed:
            flags, defaults = (*flags, "--enable-lora"), defaults | FOR_ADAPTERS
        if has_gpu():
            flags, defaults = (*flags, *GPU_FLAGS), defaults | GPU_VARIABLES
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                [*command, *flags, *self.flags],
                env=defaults | {"OMP_NUM_THREADS": str(self.threads)} | dict(os.environ) | LOCAL | NEEDED,
                stdout=log,
                stderr=log,
                start_new_session=True,  # So that its engine's processes can be killed with it
            )

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def wait_until_up(self) -> None:
        deadline = time.monotonic() + START_SECONDS
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), direct.open(f"{self.url}/health", timeout=5):
                return
            time.sleep(0.5)
        raise RuntimeError(
            f"vLLM did not start. The end of {self.log}:\n{self.log.read_text(errors='replace')[-3000:]}"
        )
