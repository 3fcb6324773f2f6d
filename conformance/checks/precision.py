"""A scenario in the precision that the check asks for."""

from scenarios.kinds import Scenario

from ..api.declaration import Declaration


def in_precision(scenario: Scenario, declaration: Declaration) -> Scenario:
    return scenario
