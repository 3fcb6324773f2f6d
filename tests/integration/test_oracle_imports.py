"""The oracle loads the reference by its path, where import-linter cannot follow, so this looks at a real run."""

import sys

from conformance.api.declaration import Declaration
from conformance.launch.processes import run_in_processes
from conformance.oracle.load import NAME
from conformance.oracle.run import by_oracle
from scenarios import CATALOGUE


def modules_after_two_runs():
    for name in ("objective/everything", "objective/rloo-kl"):
        by_oracle(CATALOGUE[name].run, Declaration(), None)
    return list(sys.modules)


def test_the_oracle_runs_on_the_core_alone():
    (modules,) = run_in_processes(modules_after_two_runs, (), [{}])
    assert f"{NAME}.trainer" in modules
    assert not [name for name in modules if name.startswith(("grpo_runtime", "neuron_impl", f"{NAME}.extras"))]
