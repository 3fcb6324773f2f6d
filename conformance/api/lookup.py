"""The ids of a check's scenarios, and from an id to its scenario."""

from scenarios import CATALOGUE
from scenarios.generated.catalogue import default_scenarios, explored_ids, generated_named
from scenarios.kinds import Scenario

from .settings import Settings


def scenario_named(scenario_id: str) -> Scenario:
    """Raises KeyError if there is none, or ValueError for a case that is wrongly written."""
    return CATALOGUE.get(scenario_id) or generated_named(scenario_id)


def scenario_ids(settings: Settings, full: bool) -> list[str]:
    """Those of a check, before -k chooses among them."""
    if settings.cases:
        return list(settings.cases)
    named = [name for name, scenario in CATALOGUE.items() if full or not scenario.full_only]
    return [*named, *settings.more_cases, *default_scenarios(), *explored_ids(settings.explore, settings.seed)]


def is_scenario(scenario_id: str) -> bool:
    try:
        scenario_named(scenario_id)
    except (KeyError, ValueError):
        return False
    return True


def topic_of(scenario_id: str) -> str:
    return scenario_id.partition("/")[0]
