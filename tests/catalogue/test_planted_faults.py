"""Every scenario must fail on a fault of the kind that it is there for, and name the right stage."""

import pytest
from helpers import evidence
from test_static_trainer_faults import IN_THE_STATIC_TRAINER, ON_XLA
from trl_faults import IN_TRL

from conformance.checks.dispatch import judge
from proofs.forks import FAULTS, faulty, name_of
from scenarios import CATALOGUE


def test_every_scenario_has_a_fault():
    planted = [fault.scenario for fault in FAULTS.values()] + [fault[0] for fault in IN_THE_STATIC_TRAINER + ON_XLA]
    assert {*planted, *IN_TRL} == set(CATALOGUE)


@pytest.mark.filterwarnings("ignore::UserWarning")  # A faulty trainer has much to warn of.
@pytest.mark.parametrize(
    "name", [evidence(name) if CATALOGUE[each.scenario].full_only else name for name, each in FAULTS.items()]
)
def test_a_fault_in_a_fork_of_the_reference(name, tmp_path, monkeypatch):
    monkeypatch.setattr("conformance.checks.parity.diagnose", lambda *_: None)  # Slow, and tested apart
    fault = FAULTS[name]
    fork = faulty(tmp_path, fault)
    result = judge(CATALOGUE[fault.scenario], fork, name_of(fork))
    assert (result.status, result.stage) == ("error" if fault.stage == "run" else "fail", fault.stage), result.message
    assert result.status == "fail" or result.message.startswith(("FloatingPointError", "RuntimeError: quantile"))
