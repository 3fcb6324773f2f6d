"""Cases as scenarios. Those of the default run are `generated/N`, drawn ones `explored/SEED-N`, and any `case/...`."""

import re
from dataclasses import replace
from functools import cache

from ..kinds import Generated
from .cases import Case, described, drawn, pairwise, parsed, slow_cases, written
from .runs import run_of

OF_A_CASE = "case/"
NAMED = {"precision", "devices", "epochs"}  # Named scenarios have the slow values of these alone.


def named(scenario_id: str, claim: str, text: str) -> Generated:
    case = parsed(text)
    return Generated(scenario_id, claim, run_of(case, text=scenario_id.startswith("text/")), case)


def alone(prefix: str, text: str) -> Generated:
    with_values = f"With {described(case)}, a" if (case := parsed(text)) else "A"
    return named(prefix + text, f"{with_values} run trains as the reference does.", text)


def mixed(scenario_id: str, case: Case) -> Generated:
    claim = f"A mix of {len(case)} inputs and options trains as the reference does."
    return Generated(scenario_id, claim, run_of({}, text=False), case, is_mix=True)


@cache
def default_scenarios() -> dict[str, Generated]:
    scenarios = [mixed(f"generated/{index:03}", case) for index, case in enumerate(pairwise(), 1)]
    scenarios = [replace(each, skips_self_checks=True) for each in scenarios]
    scenarios += [alone("generated/", written(case)) for case in slow_cases() if not case.keys() & NAMED]
    return {each.id: each for each in scenarios}


def explored_ids(count: int, seed: int) -> list[str]:
    return [f"explored/{seed}-{index}" for index in range(1, count + 1)]


def generated_named(scenario_id: str) -> Generated:
    """Raises ValueError for a case that is wrongly written, and KeyError for any other id that is not one of these."""
    if scenario_id.startswith(OF_A_CASE):
        return alone(OF_A_CASE, scenario_id.removeprefix(OF_A_CASE))
    if match := re.fullmatch(r"explored/([0-9]+)-([0-9]+)", scenario_id):
        return mixed(scenario_id, drawn(*map(int, match.groups())))
    return default_scenarios()[scenario_id]
