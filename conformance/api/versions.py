"""The versions of what is installed, found without importing it."""

import platform
import re
from importlib.metadata import PackageNotFoundError, version

# Of other people's trainers, by the names of their subjects
DISTRIBUTIONS = {name: name for name in ("trl", "verl", "openrlhf", "unsloth")}
DISTRIBUTIONS |= {"swift": "ms-swift", "tunix": "google-tunix"}
TITLES = {"trl": "TRL", "verl": "verl", "swift": "ms-swift", "openrlhf": "OpenRLHF"}
TITLES |= {"unsloth": "Unsloth", "tunix": "Tunix"}
REPORTED = (
    "grpo-conformance",
    "torch",
    "torch-xla",
    "transformers",
    "peft",
    "trl",
    "verl",
    "ms-swift",
    "openrlhf",
    "deepspeed",
    "unsloth",
    "unsloth-zoo",
    "google-tunix",
    "jax",
    "torch-neuronx",
    "neuronx-cc",
    "libneuronxla",
)


def installed_version(package: str) -> str:
    """Empty if it is not installed."""
    try:
        return version(package)
    except PackageNotFoundError:
        return ""


def release_of(version: str) -> tuple[int, ...]:
    """Its leading numbers, so that a development or local build counts as its release. (0,) if it has none."""
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else (0,)


def installed_versions() -> dict[str, str]:
    found = {"python": platform.python_version()} | {package: installed_version(package) for package in REPORTED}
    return {name: number for name, number in found.items() if number}
