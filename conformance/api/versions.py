"""The versions of what is installed, found without importing it."""

import platform
import re
from importlib.metadata import PackageNotFoundError, version

REPORTED = (
    "grpo-conformance",
    "torch",
    "torch-xla",
    "transformers",
    "peft",
    "trl",
    "verl",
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
