"""The entry point of a launched process. It sets the environment before it imports the function to call."""

import gc
import os
import pickle
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..api.job import Unsupported
from ..api.results import Crash, Mismatch
from ..api.settings import Environment, update_environment


@dataclass(frozen=True)
class Files:
    """What a launcher and its processes exchange. Unlike a pipe, a file outlasts a process that is killed."""

    folder: Path

    @property
    def call(self) -> Path:
        return self.folder / "call"

    def result(self, rank: int) -> Path:
        return self.folder / f"result-{rank}"

    def log(self, rank: int) -> Path:
        return self.folder / f"log-{rank}"


def main(rank: int, environments: Sequence[Environment], files: Files) -> None:
    gc.freeze()  # A collection would walk the fork server's million objects, and so copy every page that holds one.
    os.environ.clear()
    update_environment(environments[rank])
    with files.log(rank).open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    try:
        function, arguments = pickle.loads(files.call.read_bytes())
        result = function(*arguments)
    except (Unsupported, Mismatch, Crash) as error:
        result = error
    except Exception as error:
        result = Crash.of(error)
    files.result(rank).write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(isinstance(result, Exception))  # Its other threads may still be waiting for another rank.
