"""Whether this process only compiles. Its graphs then do not run, and give placeholders."""

import os

from grpo_runtime.devices import compiles_only

from ..torch_private import is_in_neuron_compile_only


def extracts_graphs_only() -> bool:
    is_parallel_compile = os.environ.get("NEURON_EXTRACT_GRAPHS_ONLY", "0") not in ("", "0")  # On the XLA stack
    return is_parallel_compile or compiles_only() or is_in_neuron_compile_only()
