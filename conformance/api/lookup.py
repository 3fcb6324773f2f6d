"""From the id of a scenario to the scenario."""

from scenarios import CATALOGUE
from scenarios.generated.catalogue import generated_named
from scenarios.kinds import Scenario


def scenario_named(scenario_id: str) -> Scenario:
    """Raises KeyError if there is none, or ValueError for a case that is wrongly written."""
    return CATALOGUE.get(scenario_id) or generated_named(scenario_id)


def is_scenario(scenario_id: str) -> bool:
    try:
        scenario_named(scenario_id)
    except (KeyError, ValueError):
        return False
    return True


def topic_of(scenario_id: str) -> str:
    return scenario_id.partition("/")[0]
