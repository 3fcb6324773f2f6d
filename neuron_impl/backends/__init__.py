"""The back ends. Each says how a tensor reaches the device, and how a function of tensors becomes a program."""

import os
from importlib.util import find_spec

import psutil

from grpo_runtime.devices import check_no_idle_accelerator, device_type, has_neuron_device

from ..topology import Topology
from .base import Backend, NotStaticError, Program
from .eager import EagerBackend
from .precompiling import extracts_graphs_only

__all__ = ["Backend", "NotStaticError", "Program", "extracts_graphs_only", "open_backend"]


def open_backend(
    name: str,
    use_cpu: bool,
    topology: Topology | None = None,
    compiler: str = "inductor",
    *,
    replay: bool = True,
    verify: bool = False,
) -> Backend:
    topology = topology or Topology()
    if name == "auto":
        name = best_backend(use_cpu, topology)
    if name != "xla" and topology.is_spmd:
        raise ValueError(f"spmd_devices needs backend='xla'. With backend={name!r}, start a process for each device.")
    if name == "eager":
        return EagerBackend(use_cpu)
    if name == "compile":
        from .compiled import CompileBackend

        # A graph that has collectives cannot be tried by one process alone.
        return CompileBackend(
            use_cpu, compiler, checks_kernels=verify and not (topology.splits_weights or topology.zero1)
        )
    choose_xla_device(use_cpu)
    if find_spec("torch_xla") is None:
        raise ModuleNotFoundError(
            "backend='xla' needs torch-xla, which is not installed. Install grpo-conformance with its `xla` extra, "
            "or set backend='eager'.",
            name="torch_xla",
        )
    from .xla import XlaBackend

    return XlaBackend(use_cpu, topology, replay)


def best_backend(use_cpu: bool, topology: Topology) -> str:
    if topology.is_spmd:
        return "xla"
    # TorchNeuron's eager mode compiles and launches each operator alone. A GPU's kernels are fused without a compile.
    if (kind := device_type(use_cpu)) != "cpu":
        return "compile" if kind == "neuron" else "eager"
    # On a CPU, eager mode computes no padding and compiles nothing.
    has_accelerator = has_neuron_device() or os.environ.get("PJRT_DEVICE", "CPU") not in ("CPU", "NEURON")
    needs_xla = (has_accelerator and not use_cpu) or extracts_graphs_only()
    return "xla" if needs_xla and find_spec("torch_xla") else "eager"


def eager_in_place_of(backend: Backend) -> Backend | None:
    """On the same hardware, for a model that `backend` cannot run. XLA's devices have no eager mode."""
    return EagerBackend(use_cpu=backend.hardware == "CPU") if backend.name == "compile" else None


def device_at_launch() -> str | None:
    """Importing torch-xla sets the variable, so only the process's first environment shows what the user asked for."""
    return psutil.Process().environ().get("PJRT_DEVICE")


def choose_xla_device(use_cpu: bool) -> None:
    """torch-xla takes Neuron wherever its libraries are installed, and the CPU wherever they are not."""
    asked, lacks_device = device_at_launch(), not has_neuron_device() and not extracts_graphs_only()
    if asked == "NEURON" == os.environ.get("PJRT_DEVICE") and lacks_device:
        raise ValueError("PJRT_DEVICE=NEURON, but there is no /dev/neuron device. Unset it to train on the CPU.")
    if asked is None and not use_cpu and (kind := device_type(use_cpu)) != "cpu":
        raise ValueError(
            f"torch-xla cannot use this machine's {kind} device, so backend='xla' would train on the CPU. "
            "Set backend='auto', or use_cpu=True."
        )
    if asked != "CPU" and not use_cpu and has_neuron_device() and not find_spec("libneuronxla"):
        raise ValueError(
            "This machine has a Neuron device, but libneuronxla is not installed, so training would run on the CPU. "
            "Install torch-neuronx from AWS's index, or set use_cpu=True."
        )
    if asked is None and not use_cpu and not has_neuron_device():
        check_no_idle_accelerator()
    if asked != "NEURON" and os.environ.get("PJRT_DEVICE", "NEURON") == "NEURON" and (use_cpu or lacks_device):
        os.environ["PJRT_DEVICE"] = "CPU"
