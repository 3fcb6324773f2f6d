"""grpo-check --new-adapter"""

from pathlib import Path


def new_adapter(path: Path) -> int:
    raise NotImplementedError
