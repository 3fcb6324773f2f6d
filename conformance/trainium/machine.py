"""What a machine has of Neuron: its devices and its SDK. Only the standard library is used, so nox can import this."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..api.results import CannotRun
from ..api.versions import release_of

# SDK 2.29.1 is the last that trains on PyTorch/XLA.
SDK = {"torch-neuronx": "2.9.0.2.13.26312", "neuronx-cc": "2.24.8799.0", "libneuronxla": "2.2.16408.0"}
DRIVER = "2.27"
# TorchNeuron, since SDK 2.33. Its package has the same name, and its version begins with that of its torch.
NATIVE_SDK = ("torch-neuronx==2.14.*", "neuronx-cc==2.*", "nki>=0.6")
NATIVE_TORCH = ("torch==2.14.0", "--index-url=https://download.pytorch.org/whl/cpu")
OLDEST_NATIVE, OLDEST_NATIVE_DRIVER, NATIVE_PYTHONS = (2, 13), (2, 31), ("3.12", "3.13", "3.14")
INDEX = "https://pip.repos.neuron.amazonaws.com"
PYTHONS = ("3.11", "3.12")
DEVICE_FOLDER, AWS_ENVIRONMENTS = Path("/dev"), Path("/opt")
NEURON_LS = ("neuron-ls", "/opt/aws/neuron/bin/neuron-ls")
INSTEAD = "Without Trainium, `nox -s conformance-cpu` and `nox -s conformance-stand-in` check what needs none"
ASK = """import importlib.metadata as m, json, platform, sys, sysconfig
found = {each.name.replace("_", "-").lower(): each.version for each in m.distributions()}
print(json.dumps([sys.version_info[:2], sysconfig.get_path("purelib"), platform.libc_ver()[1], found,
    sysconfig.get_config_var("LIBDIR")]))"""


@dataclass(frozen=True)
class Devices:
    instance: str
    cores: list[int]
    driver: str

    @property
    def suit_torch_neuron(self) -> bool:
        return not self.instance.startswith(("trn1", "inf2")) and release_of(self.driver) >= OLDEST_NATIVE_DRIVER


@dataclass(frozen=True)
class Installation:
    python: str
    python_version: str
    packages_folder: str
    glibc: str
    versions: dict[str, str]  # Of those packages of the SDK that it has
    libraries_folder: str = ""  # With the libpython that torch-xla links against
    is_native: bool = False  # It has TorchNeuron, or is to get it, and not the XLA stack.


def refusal(cause: str) -> CannotRun:
    return CannotRun(f"{cause} {INSTEAD}.")


def find_devices() -> Devices:
    if not any(DEVICE_FOLDER.glob("neuron[0-9]*")):
        raise refusal("There is no Neuron device (/dev/neuron0). Use a Trainium instance that has aws-neuronx-dkms.")
    try:
        listed = neuron_ls()
        count = sum(device["nc_count"] for device in listed)
    except (OSError, ValueError, KeyError, TypeError, subprocess.SubprocessError) as error:
        raise refusal(f"`neuron-ls --json-output` failed ({error}). Install aws-neuronx-tools.") from error
    if not count:
        raise refusal("neuron-ls lists no cores.")
    if users := [process["pid"] for device in listed for process in device.get("neuron_processes") or ()]:
        raise refusal(f"Process {users[0]} is using a Neuron device. Stop it first.")
    instance, driver = (
        path.read_text().strip() if path.exists() else "unknown"
        for path in (Path("/sys/devices/virtual/dmi/id/product_name"), Path("/sys/module/neuron/version"))
    )
    return Devices(instance, list(range(count)), driver)


def neuron_ls() -> Any:
    tool = next(filter(shutil.which, NEURON_LS), NEURON_LS[0])
    return json.loads(subprocess.run([tool, "--json-output"], capture_output=True, check=True, timeout=30).stdout)


def installation_of(python: str) -> Installation:
    version, folder, glibc, found, libraries = json.loads(
        subprocess.run([python, "-c", ASK], capture_output=True, check=True).stdout
    )
    of_sdk = {name: found[name] for name in SDK if name in found}
    is_native = release_of(of_sdk.get("torch-neuronx", "")) >= OLDEST_NATIVE
    return Installation(python, ".".join(map(str, version)), folder, glibc, of_sdk, libraries or "", is_native)


def problem_with(installation: Installation) -> str | None:
    """With no package of the SDK, whether it could be installed there."""
    versions, where = installation.versions, installation.python
    pythons, needed = (NATIVE_PYTHONS, ("torch-neuronx", "neuronx-cc")) if installation.is_native else (PYTHONS, SDK)
    if installation.python_version not in pythons:
        return f"{where} is Python {installation.python_version}. This needs {' or '.join(pythons)} for the SDK."
    if release_of(installation.glibc) < (2, 35):
        return f"torch-neuronx needs glibc 2.35, and this machine has {installation.glibc or 'none'}. Use Ubuntu 24.04."
    if missing := [name for name in needed if versions and name not in versions]:
        return f"{where} has {', '.join(versions)}, but not {', '.join(missing)}. Install them from {INDEX}."
    for name, version in versions.items():
        if release_of(version)[0] < 2:
            return f"{name} {version} in {where} is PyPI's placeholder, or too old. Install it from {INDEX}."
    plugin = release_of(versions.get("torch-neuronx", SDK["torch-neuronx"]))
    if not installation.is_native and (plugin[:2] != (2, 9) or plugin[:5] > release_of(SDK["torch-neuronx"])[:5]):
        return (
            f"torch-neuronx {versions['torch-neuronx']} in {where} is not of Neuron SDK 2.27 to 2.29, which train on "
            "PyTorch/XLA 2.9, nor is it TorchNeuron (2.13 or later). Use an environment with one of those, or with no "
            "Neuron package."
        )
    return None


def find_installation(wants_native: bool = False) -> Installation:
    """This Python's if it has one, or else one of those of AWS's images, or else this Python to install it in."""
    current = installation_of(sys.executable)
    if not current.versions:
        current = replace(current, is_native=wants_native)
    others = [] if current.versions else sorted(AWS_ENVIRONMENTS.glob("*neuron*/bin/python"), reverse=True)
    fit = [each for each in map(installation_of, map(str, others)) if each.versions and not problem_with(each)]
    if not fit and (problem := problem_with(current)):
        raise refusal(problem)
    return [*sorted(fit, key=lambda each: each.is_native != wants_native), current][0]


def setup_commands(installation: Installation, folder: Path) -> list[list[str]]:
    """They make an environment in `folder` that sees the machine's SDK, if it has one, and leaves that as it is."""
    python = str(folder / "bin" / "python")
    link = "import sys, sysconfig; print(sys.argv[1], file=open(sysconfig.get_path('purelib') + '/neuron.pth', 'w'))"
    # Exact versions, since PyPI has placeholders under these names. pip, since uv would not see the linked packages.
    sdk = [f"{name}=={version}" for name, version in (installation.versions or SDK).items()]
    pip, is_new_native = [python, "-m", "pip", "install"], installation.is_native and not installation.versions
    project = ["-e", ".[neuron]" if installation.is_native else ".[xla]"]
    return [
        [installation.python, "-m", "venv", str(folder)],
        *([[python, "-c", link, installation.packages_folder]] if installation.versions else []),
        *([[*pip, *NATIVE_TORCH]] if is_new_native else []),
        [*pip, f"--extra-index-url={INDEX}", *(NATIVE_SDK if is_new_native else sdk), *project],
    ]
