"""Cases as scenarios. Those of the default run are `generated/N`, drawn ones `explored/SEED-N`, and any `case/...`."""

import re
from functools import cache

from ..kinds import Generated
from .cases import Case, described, drawn, pairwise, parsed, slow_cases, written
from .runs import run_of

OF_A_CASE = "case/"


def scenario_of(scenario_id: str, case: Case, claim: str = "") -> Generated:
    with_values = f"With {described(case)}, a" if case else "A"
    return Generated(scenario_id, claim or f"{with_values} run trains as the reference does.", run_of({}, False), case)


def mixed(scenario_id: str, case: Case) -> Generated:
    return scenario_of(scenario_id, case, f"A mix of {len(case)} inputs and options trains as the reference does.")


@cache
def default_scenarios() -> dict[str, Generated]:
    scenarios = [mixed(f"generated/{index:03}", case) for index, case in enumerate(pairwise(), 1)]
    scenarios += [scenario_of(f"generated/{written(case)}", case) for case in slow_cases()]
    return {each.id: each for each in scenarios}


def explored_ids(count: int, seed: int) -> list[str]:
    return [f"explored/{seed}-{index}" for index in range(1, count + 1)]


def generated_named(scenario_id: str) -> Generated:
    """Raises ValueError for a case that is wrongly written, and KeyError for any other id that is not one of these."""
    if scenario_id.startswith(OF_A_CASE):
        return scenario_of(scenario_id, parsed(scenario_id.removeprefix(OF_A_CASE)))
    if match := re.fullmatch(r"explored/([0-9]+)-([0-9]+)", scenario_id):
        return mixed(scenario_id, drawn(*map(int, match.groups())))
    return default_scenarios()[scenario_id]
