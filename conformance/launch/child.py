"""The start of a process that `apart` launches. It sets the environment before any library can read it."""

import gc
import os
import pickle
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path

from ..api.job import Unsupported
from ..api.results import Crash, Mismatch

Environment = Mapping[str, str | None]  # None removes a variable.


def call(environment: Environment, output: Path) -> None:
    gc.freeze()  # A collection would walk the server's million objects, and so copy every page that holds one.
    os.environ.clear()
    os.environ.update({name: value for name, value in environment.items() if value is not None})
    with output.with_suffix(".log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    try:
        function, arguments = pickle.loads(output.with_name("call").read_bytes())
        result = function(*arguments)
    except (Unsupported, Mismatch, Crash) as error:
        result = error
    except Exception as error:
        result = Crash(f"{type(error).__name__}: {error}", traceback.format_exc())
    output.write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(isinstance(result, Exception))  # A rank's own threads may still be waiting for another.
