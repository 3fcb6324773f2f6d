"""Each scenario of real inputs fails on a subclass of TRL's trainer with a fault of its kind, and says where."""

import pytest
from trl_faults import IN_TRL

from conformance.checks.dispatch import judge
from conformance.subjects.trl.trainer import TrlSubject
from scenarios import CATALOGUE

PLANTED = [(scenario, *each) for scenario, faults in IN_TRL.items() for each in faults]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("scenario", "trainer_class", "stage", "words"), PLANTED, ids=[f"{each[0]}-{each[1].__name__}" for each in PLANTED]
)
def test_a_fault_in_a_subclass_of_trl(scenario, trainer_class, stage, words, monkeypatch):
    monkeypatch.setattr("conformance.compare.diagnosis.Search.proposal", lambda _: None)  # Slow, and tested apart
    result = judge(CATALOGUE[scenario], TrlSubject(trainer_class))
    assert (result.status, result.stage) == ("fail", stage), result.message
    assert words in f"{result.message} {result.cause}"
