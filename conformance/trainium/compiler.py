"""Compiling a graph with AWS's compiler, where that is installed. It needs no device."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from .hlo import Graph
from .rules import Violation


def has_compiler() -> bool:
    return shutil.which("neuronx-cc") is not None


def compiler_violations(graph: Graph, target: str) -> list[Violation]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "graph.hlo").write_bytes(graph.proto)
        command = ["neuronx-cc", "compile", "graph.hlo", "--framework", "XLA", "--target", target]
        command += ["--auto-cast", "none", "--output", "graph.neff"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        if not done.returncode and Path(folder, "graph.neff").exists():
            return []
    output = done.stdout + done.stderr
    coded = re.search(r"NCC_(\w+)\]?:? *(.*)", output)
    code, text = coded.groups() if coded else ("UNKNOWN", output.strip()[-500:] or f"It ended with {done.returncode}.")
    return [Violation(code, "error", text, graph.name, "neuronx-cc")]
