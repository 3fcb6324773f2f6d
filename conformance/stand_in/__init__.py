"""A stand-in for TorchNeuron's device `neuron`, which computes on the CPU.

It rejects mixed devices, runs fp64 as fp32, and counts operations, reads and the operators that AWS says fall back to
the CPU. So it proves where tensors are placed. It proves nothing about the hardware, or about AWS's compiler.
"""

from functools import cache

from ..api.results import CannotRun
from ..api.versions import installed_version, release_of
from .counts import COUNTS, Counts

__all__ = ["COUNTS", "Counts", "install"]

OLDEST_TORCH = (2, 13)
CAVEAT = (
    "The device is a stand-in that computes on the CPU. It shows where tensors are placed, what is read from the "
    "device, and what AWS lists as falling back. It shows nothing of Trainium or of its compiler."
)


@cache
def install() -> None:
    """For the rest of the process. Call it before transformers is imported, and before any backward pass."""
    if release_of(version := installed_version("torch")) < OLDEST_TORCH:
        raise CannotRun(
            f"The stand-in device needs torch 2.13 or later, and this is {version}. `nox -s conformance-stand-in` "
            "installs one."
        )
    if installed_version("torch-neuronx"):
        raise CannotRun("torch-neuronx is installed, and has taken the name `neuron`. Give --device neuron.")
    from . import device

    device.register()
    from . import collectives, kernels  # They name the device as they are imported.

    kernels.register()
    collectives.register()
