"""Whether the machine has a GPU. Only the standard library is used, so that nox can import this."""

import os
import shutil
import subprocess


def has_gpu() -> bool:
    """An image may have nvidia-smi and no GPU."""
    if not shutil.which("nvidia-smi") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return False
    return b"GPU " in subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True).stdout
