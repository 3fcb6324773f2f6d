"""A vLLM server that a run starts for itself. It listens on a socket in a folder that only this user can enter."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
import uuid
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import quote

from .. import supervisor
from ..options import Options
from .client import Client, EngineError

LAUNCHER = "vllm.entrypoints.launchers.api_server.entry"  # What `vllm serve` runs for one API server
FOR_SYNC = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True"}
LOCAL = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
# vLLM would take the trainer's launcher for its own.
OF_THE_LAUNCHER = ("RANK", "LOCAL_", "WORLD_SIZE", "GROUP_", "ROLE_", "MASTER_", "TORCHELASTIC_", "PJRT_")
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # That --max-lora-rank takes
LONGEST_PARENT = 48  # A socket's path has at most 107 bytes, and vLLM names its own by UUIDs.
POLL_SECONDS, NOTICE_SECONDS, LOG_TAIL = 0.25, 30, 2000


def wants_own_server(config: Options) -> bool:
    return config.use_vllm and config.vllm_mode == "colocate" and config.vllm_server_base_url is None


def has_server(config: Options, model: Any, device_type: str) -> bool:
    """Whether the run samples from vLLM. If it wants a server that cannot be started, that is said."""
    obstacles = {
        "vLLM is not installed, and vllm_python names no Python that has it": not (
            config.vllm_python or find_spec("vllm")
        ),
        "the model was not loaded from a folder or the Hub, where vLLM could find it": not model.config.name_or_path,
        "vLLM would not have the model's quantized weights": getattr(model, "is_quantized", False),
        "vLLM cannot share this device with the trainer": device_type not in ("cpu", "cuda"),
    }
    if wants_own_server(config) and (reason := next(filter(obstacles.get, obstacles), None)):
        warnings.warn(f"use_vllm=True, but {reason}. The trainer samples by itself.", stacklevel=3)
        return False
    return config.use_vllm


def server_flags(config: Options, model: Any, is_fp32: bool, sends_adapter: bool, on_gpu: bool) -> list[str]:
    loading: Mapping[str, Any] = getattr(config, "model_init_kwargs", None) or {}
    rank = (
        sum(max([each.r, *each.rank_pattern.values()]) for each in model.peft_config.values()) if sends_adapter else 0
    )
    flags = {
        "model": model.config.name_or_path,
        "revision": loading.get("revision"),
        "dtype": "float32" if is_fp32 and not (on_gpu and sends_adapter) else "bfloat16",  # For its LoRA kernels
        "logprobs-mode": "processed_logprobs",
        "generation-config": "vllm",
        "max-lora-rank": rank and next((each for each in LORA_RANKS if each >= rank), rank),
        "gpu-memory-utilization": config.vllm_gpu_memory_utilization,
        "tensor-parallel-size": config.vllm_tensor_parallel_size,
        "max-model-len": config.vllm_max_model_length,
        "model-impl": getattr(config, "vllm_model_impl", None),
    }
    trusts = loading.get("trust_remote_code", getattr(config, "trust_remote_code", False))
    switches = {"enable-lora": sends_adapter, "trust-remote-code": trusts, "enforce-eager": not on_gpu}
    return [
        *(f"--{name}={value}" for name, value in flags.items() if value),
        *(f"--{n}" for n in switches if switches[n]),
    ]


class OwnServer:
    """Only rank 0 starts it."""

    def __init__(self, config: Options, flags: list[str]) -> None:
        self.python, self.flags, self.log = (
            config.vllm_python or sys.executable,
            flags,
            Path(config.output_dir, "vllm.log"),
        )
        parent = tempfile.gettempdir()
        self.folder = Path(
            parent if len(os.fsencode(parent)) <= LONGEST_PARENT else "/tmp", f"vllm-{uuid.uuid4().hex[:12]}"
        )
        self.url = f"http+unix://{quote(str(self.folder / 'http'), safe='')}"
        self.supervisor: subprocess.Popen[bytes] | None = None

    def start(self, client: Client) -> None:
        """Unless it is running. The wait has no limit while it lives, as it may be downloading the model."""
        if self.supervisor:
            return
        self.folder.mkdir(mode=0o700)
        self.log.parent.mkdir(parents=True, exist_ok=True)
        command = [os.fspath(self.python), "-m", LAUNCHER, f"--uds={self.folder / 'http'}", *self.flags]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(OF_THE_LAUNCHER)}
        if self.python != sys.executable:
            inherited.pop("PYTHONPATH", None)
        with self.log.open("a") as log:
            self.supervisor = running = subprocess.Popen(
                [sys.executable, "-I", supervisor.__file__, str(os.getpid()), str(self.folder), *command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=LOCAL | inherited | FOR_SYNC | {"VLLM_RPC_BASE_PATH": str(self.folder)},
                start_new_session=True,  # So that Ctrl-C reaches the trainer alone, which then saves
            )
        started, notices = time.monotonic(), 0
        while not client.is_up():
            if running.poll() is not None:
                tail = self.log.read_text(errors="replace")[-LOG_TAIL:]
                raise EngineError(f"vLLM did not start. Set use_vllm=False, or see {self.log}, which ends:\n{tail}")
            if (seconds := time.monotonic() - started) >= notices * NOTICE_SECONDS:
                print(f"Starting vLLM ({seconds:.0f} s). Its log is {self.log}.", file=sys.stderr)
                notices += 1
            time.sleep(POLL_SECONDS)

    def stop(self) -> None:
        if running := self.supervisor:
            self.supervisor = None
            running.terminate()
            running.wait()
            shutil.rmtree(self.folder, ignore_errors=True)
