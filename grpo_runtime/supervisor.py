"""Run a command for as long as the process that started this one lives, however that ends.

    python supervisor.py PARENT_PID FOLDER COMMAND ...

It must lead a process group of its own. At the end it removes FOLDER, and kills that group.
"""

import os
import shutil
import signal
import subprocess
import sys
import time

POLL_SECONDS = 0.2


def supervise(parent: int, folder: str, command: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
        while child.poll() is None and os.getppid() == parent:
            time.sleep(POLL_SECONDS)
    except OSError as error:
        print(error, flush=True)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    supervise(int(sys.argv[1]), sys.argv[2], sys.argv[3:])
