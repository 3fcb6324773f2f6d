"""Run a trainer's reproductions. Exits 1 if a fault no longer shows."""

import argparse
import inspect
import os
import sys
import traceback
from importlib import import_module

from conformance.subjects.peers.finding import ENVIRONMENT, PEERS
from conformance.subjects.peers.stand_ins import run_ray_in_process

# These cannot even be imported without a GPU's libraries. The others run as installed, but for Ray.
NEED_SHIMS = ("openrlhf", "unsloth")

parser = argparse.ArgumentParser(prog="python -m reproductions", description=__doc__)
parser.add_argument("trainer", choices=PEERS)
parser.add_argument("faults", nargs="*")
arguments = parser.parse_args()
os.environ.update(ENVIRONMENT)
if arguments.trainer in NEED_SHIMS:
    import_module(f"conformance.subjects.peers.{arguments.trainer}.shims")
if arguments.trainer == "verl":
    run_ray_in_process()
module = import_module(f"reproductions.of_{arguments.trainer}")
faults = {name.removeprefix("fault_"): each for name, each in inspect.getmembers(module) if name.startswith("fault_")}
if unknown := set(arguments.faults) - set(faults):
    parser.error(f"there is no fault {min(unknown)}. There are {', '.join(faults)}.")
outcomes = {}
for name in arguments.faults or faults:
    try:
        faults[name]()
        outcomes[name] = "shows"
    except Exception:
        traceback.print_exc()
        outcomes[name] = "DOES NOT SHOW"
print(*(f"{name}: {outcome}" for name, outcome in outcomes.items()), sep="\n")
sys.exit(set(outcomes.values()) != {"shows"})
