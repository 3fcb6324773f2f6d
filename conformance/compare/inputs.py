"""Judging what surrounds the updates: what the rewards were given, the order of the rows, and evaluations."""

from collections.abc import Iterator

from scenarios.kinds import Run

from ..api.results import Finding
from ..fixtures.observation import Observation


def input_findings(run: Run, found: Observation) -> Iterator[Finding]:
    yield from ()
