"""What grpo-check finds out about the machine before it starts a worker."""

import os
import re
import subprocess
import sys
from dataclasses import replace

from conformance.api.results import CannotRun
from conformance.api.settings import STAND_IN, Settings
from conformance.trainium import machine

# In another process, which then gives the device's memory back
ASK = """import sys, torch
kind = torch.accelerator.current_accelerator().type if torch.accelerator.is_available() else None
if kind != sys.argv[1]:
    sys.exit(f"torch {torch.__version__} sees {kind or 'no accelerator'}.")
torch.ones(1, device=kind).sum().item()
print(torch.accelerator.device_count(), getattr(torch.get_device_module(kind), "get_device_name", str)())"""


def on_this_machine(settings: Settings) -> tuple[Settings, str]:
    """With the devices that there are. Also gives a description of them, for the report."""
    if not re.fullmatch(r"[a-z][a-z-]*", settings.device):
        raise CannotRun(
            f"--device takes a type, such as cuda, neuron or {STAND_IN}, and not {settings.device!r}. "
            "Choose among GPUs with CUDA_VISIBLE_DEVICES."
        )
    if settings.lazy and settings.subject not in ("xla", "trainium"):
        raise CannotRun("--lazy is for the subjects xla and trainium.")
    if settings.device == "neuron" or (settings.subject, settings.device) == ("trainium", "cpu"):
        settings, hardware = on_neuron_cores(settings)
    elif settings.device not in ("cpu", STAND_IN):
        settings, hardware = on_accelerators(settings)
    else:
        hardware = ""
    if settings.device_type == "neuron" and settings.compiler in (Settings.compiler, "neuron"):
        settings = replace(settings, compiler="neuron")
    elif settings.subject == "compile":
        check_compiler(settings)
    return settings, hardware


def on_accelerators(settings: Settings) -> tuple[Settings, str]:
    done = subprocess.run([sys.executable, "-P", "-c", ASK, settings.device], capture_output=True, errors="replace")
    if done.returncode:
        cause = "".join(done.stderr.strip().splitlines()[-1:])
        others = f"The usual ones are cuda, neuron, and {STAND_IN}, which needs no hardware."
        raise CannotRun(f"--device {settings.device} cannot be used here: {cause} {others}")
    count, _, name = done.stdout.splitlines()[-1].partition(" ")
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(int(count))))
    return replace(
        settings, accelerators=int(count), gpus=gpus * (settings.device == "cuda")
    ), f" ({name})" if name else ""


def on_neuron_cores(settings: Settings) -> tuple[Settings, str]:
    devices, installation = machine.find_devices(), machine.installation_of(sys.executable)
    missing = "The Neuron SDK is not installed here. `nox -s conformance-trainium` finds or installs it."
    if problem := machine.problem_with(installation) if installation.versions else missing:
        raise machine.refusal(problem)
    if not installation.is_native and settings.device == "neuron":
        raise CannotRun("--device neuron needs TorchNeuron, and this is the XLA stack. Check the subject trainium.")
    if installation.is_native and settings.lazy:
        raise CannotRun("--lazy is for the XLA stack, and this is TorchNeuron.")
    if installation.is_native:  # `trainium` is the back end that the trainer would choose here.
        subject = "compile" if settings.subject == "trainium" else settings.subject
        settings = replace(settings, subject=subject, device="neuron")
    elif not devices.driver.startswith(f"{machine.DRIVER}."):
        print(f"grpo-check: the driver is {devices.driver}, and SDK 2.29's is {machine.DRIVER}.", file=sys.stderr)
    hardware = f" (instance {devices.instance}, {len(devices.cores)} cores, driver {devices.driver})"
    return replace(settings, neuron_cores=len(devices.cores), accelerators=len(devices.cores)), hardware


def check_compiler(settings: Settings) -> None:
    try:
        from neuron_impl.backends import compiled

        compiled.check_compiler(settings.compiler, on_cpu=settings.device == "cpu")
    except (ImportError, ValueError) as error:
        raise CannotRun(str(error)) from error
