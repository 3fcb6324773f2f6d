"""The reference that was installed with this suite, whatever else is importable as `reference`."""

import sys
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

FOLDER = Path(__file__).resolve().parent.parent / "reference"
NAME = "_grpo_oracle"


@cache
def package() -> ModuleType:
    spec = spec_from_file_location(NAME, FOLDER / "__init__.py", submodule_search_locations=[str(FOLDER)])
    assert spec and spec.loader
    sys.modules[NAME] = loaded = module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def module(name: str) -> ModuleType:
    package()
    return import_module(f"{NAME}.{name}")
