"""Entries that are proposed for a declaration, and making one proposal of those of many scenarios."""

from collections.abc import Iterable, Mapping
from typing import Any

from .results import Result

NESTED = ("options", "fixed")
Flat = dict[str, Any]  # Entries by path, such as "std_epsilon" or "fixed.beta"


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for path, value in flat.items():
        section, _, name = path.rpartition(".")
        (entries.setdefault(section, {}) if section else entries)[name] = value
    return entries


def flattened(entries: Mapping[str, Any]) -> Flat:
    flat = {name: value for name, value in entries.items() if name not in NESTED}
    return flat | {f"{each}.{name}": value for each in NESTED for name, value in entries.get(each, {}).items()}


def proposed_entries(results: Iterable[Result]) -> dict[str, Any]:
    """Where scenarios differ on a value, the one in which it mattered most has measured it best."""
    votes = [
        (result.details.get("effects", {}).get(path, 0), path, value)
        for result in results
        if result.status == "fail"
        for path, value in flattened(result.details.get("convention", {})).items()
    ]
    chosen = {path: value for _, path, value in sorted(votes, key=lambda vote: vote[0])}
    return nested(dict(sorted(chosen.items())))


def proposal(results: Iterable[Result]) -> str:
    """Empty if no failure is explained by something that can be declared."""
    failures = [result for result in results if result.status == "fail"]
    if not (entries := proposed_entries(failures)):
        return ""
    explained = sum("convention" in result.details for result in failures)
    return (
        f"Differences that can be declared explain {explained} of {len(failures)} failures. "
        f"Put those that are on purpose in `conformance`, in place of any entry of the same name:\n    {entries!r}"
    )
