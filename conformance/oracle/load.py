"""The reference that was installed with this suite, under a private name, so that no fork can shadow it."""

from functools import cache
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ..api.importing import import_file

FOLDER = Path(__file__).resolve().parents[2] / "reference"
NAME = "_grpo_oracle"


@cache
def package() -> ModuleType:
    return import_file(NAME, FOLDER / "__init__.py")


def module(name: str) -> ModuleType:
    package()
    return import_module(f"{NAME}.{name}")
