"""Whether a user's subject is meant for XLA, asked in a process of its own.

Only importing the subject can tell, and by then transformers and accelerate have read `USE_TORCH_XLA` for good.
"""

import os
import subprocess
import sys

NOT_ON_XLA = 77  # An exit status
ASK = f"""
import os, sys
from conformance.api.capabilities import Capabilities
from conformance.subjects import load_subject
os._exit(0 if Capabilities.of(load_subject(sys.argv[1])).on_xla else {NOT_ON_XLA})
"""


def may_be_on_xla(name: str) -> bool:
    """True too for one that does not load, whose error the caller will then see for itself."""
    command, environment = [sys.executable, "-P", "-c", ASK, name], os.environ | {"USE_TORCH_XLA": "1"}
    quiet = subprocess.DEVNULL
    return subprocess.call(command, env=environment, stdin=quiet, stdout=quiet, stderr=quiet) != NOT_ON_XLA
