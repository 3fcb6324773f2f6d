"""grpo-check --new-adapter"""

import shlex
from pathlib import Path

from conformance.api.results import CannotRun
from grpo_runtime.terminal import printable

SKELETON = Path(__file__).with_name("adapter_skeleton.py")


def new_adapter(path: Path) -> int:
    if path.suffix != ".py":
        raise CannotRun(f"An adapter is a Python file, so its name must end in .py, and {path} does not.")
    try:
        with path.open("xb") as file:
            file.write(SKELETON.read_bytes())
    except FileExistsError as error:
        raise CannotRun(f"{path} exists, and was left as it is. Give the name of a new file.") from error
    except OSError as error:
        raise CannotRun(f"The adapter cannot be written to {path}: {error.strerror}.") from error
    subject = f"{'./' * str(path).startswith('-')}{path}:Adapter"
    print(printable(f"Wrote {path}. It passes as it is. Put your trainer in at the places marked CHANGE, and run:"))
    print(printable(f"    grpo-check {shlex.quote(subject)}"))
    return 0
