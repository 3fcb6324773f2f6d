"""Whether this process only compiles. Its graphs then do not run, and give placeholders."""

import os

from ..torch_private import is_in_neuron_compile_only

# Of `neuron_parallel_compile` on the XLA stack, and of TorchNeuron
VARIABLES = ("NEURON_EXTRACT_GRAPHS_ONLY", "TORCH_NEURONX_COMPILE_ONLY")


def extracts_graphs_only() -> bool:
    return any(os.environ.get(name, "0") not in ("", "0") for name in VARIABLES) or is_in_neuron_compile_only()
