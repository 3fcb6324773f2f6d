"""What has moved since an earlier report of the same subject."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..api.lookup import is_scenario
from ..api.results import CannotRun, Change, Result

STATUSES = ("pass", "fail", "known", "unsupported", "error")
SAME_SIZE = 0.01  # Rounding and another release of torch move the size of a failure by far less.


@dataclass
class Baseline:
    declared: dict[str, Any]
    results: dict[str, Result]
    versions: dict[str, Any] = field(default_factory=dict)
    device: str = ""
    has_coverage: bool = True  # A released report does not say which of its passes could not have failed.


def read_baseline(path: Path, subject: str, bf16: bool = False) -> Baseline:
    def refusal(reason: str) -> CannotRun:
        return CannotRun(f"The baseline {path} {reason}. Give a report that --json wrote for {subject}.")

    try:
        saved = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise refusal(f"could not be read: {error}") from error
    if not isinstance(saved, dict) or not isinstance(saved.get("results"), list) or not saved["results"]:
        raise refusal("holds no results")
    if saved.get("schema") != 1:
        raise refusal(f"has the schema {saved.get('schema')!r}, and this release reads 1")
    if not same_subject(str(saved.get("subject")), subject):
        raise refusal(f"is of the subject {saved.get('subject')!r}")
    if bool(saved.get("bf16")) != bf16:
        raise refusal(f"was made {'without' if bf16 else 'with'} --bf16, so its errors are of another size")
    results = {}
    for index, entry in enumerate(saved["results"]):
        if not is_result(entry) or entry["scenario"] in results:
            raise refusal(f"has a result that is damaged or repeated, at index {index}")
        results[entry["scenario"]] = Result(**{name: entry[name] for name in entry if name in Result.__annotations__})
    if not_run := sum(not result.has_run for result in results.values()):
        raise refusal(f"is partial: its check was stopped before {not_run} of {len(results)} scenarios had run")
    declared, versions = (each if isinstance(each := saved.get(key), dict) else {} for key in ("declared", "versions"))
    return Baseline(declared, results, versions, str(saved.get("device", "")), "coverage" in saved)


def same_subject(one: str, other: str) -> bool:
    """A file may be named from another folder, as in another checkout."""

    def name(subject: str) -> str:
        return Path(subject).name if ".py:" in subject else subject

    return name(one) == name(other)


def is_result(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(details := entry.get("details", {}), dict):
        return False
    numbers = entry.get("error"), entry.get("bound"), details.get("update_error")
    return (
        isinstance(entry.get("scenario"), str)
        and entry.get("status") in STATUSES
        and isinstance(details.get("stages", []), list)
        and isinstance(entry.get("not_checked", {}), dict)
        and all(isinstance(number, int | float | None) for number in numbers)
    )


def changes_since(
    baseline: Baseline, results: list[Result], declared: dict[str, Any], versions: dict[str, str], device: str = ""
) -> Iterator[Change]:
    if device and baseline.device and device != baseline.device:
        yield Change("device", None, f"{baseline.device} -> {device}")
    for kind, old, new in (("versions", baseline.versions, versions), ("declared", baseline.declared, declared)):
        for name in sorted(old.keys() | new.keys()):
            if old.get(name) != new.get(name):
                yield Change(kind, None, f"{name}: {old.get(name, 'none')} -> {new.get(name, 'none')}")
    now = {result.scenario: result for result in results}
    if not_run := sum(not result.has_run for result in results):
        yield Change("check", None, f"stopped early, so {not_run} of {len(results)} scenarios were not compared")
    for result in (result for result in results if result.has_run):
        if before := baseline.results.get(result.scenario):
            yield from change_in(before, result, baseline.has_coverage)
        else:
            yield Change(result.scenario, result.stage, f"new, and {result.status}")
    for scenario, before in baseline.results.items():
        if not is_scenario(scenario):
            yield Change(scenario, None, "no longer in the catalogue")
        elif scenario not in now and before.status != "unsupported":
            yield Change(scenario, None, f"lost coverage: {before.status} -> not run. Keep -k and --full alike.", True)


def change_in(before: Result, now: Result, has_coverage: bool) -> Iterator[Change]:
    moved = f"{before.status} -> {now.status}"
    failures = ("fail", "known")
    if (before.status, now.status) == ("pass", "unsupported") and now.not_checked and not has_coverage:
        yield Change(now.scenario, None, f"{moved}, as that pass could not have failed")
    elif now.status == "unsupported" and before.status != "unsupported":
        yield Change(now.scenario, None, f"lost coverage: {moved}", True)
    elif before.status in failures and now.status in failures:
        if difference := difference_between(before, now):
            yield Change(now.scenario, now.stage, f"the failure has changed: {difference}", True)
        elif before.status != now.status:
            yield Change(now.scenario, now.stage, moved)
    elif before.status != now.status:
        stage = before.stage if now.status == "pass" else now.stage
        size = f", with an error of {now.error:.2g}" if now.status in failures and now.error is not None else ""
        yield Change(now.scenario, stage, moved + size, now.status in ("fail", "error"))
    elif has_coverage and now.status == "pass" and (parts := sorted(now.not_checked.keys() - before.not_checked)):
        yield Change(now.scenario, None, f"lost coverage: no longer checked: {', '.join(parts)}", True)
    elif lost := [stage for stage in before.details.get("stages", []) if stage not in now.details.get("stages", [])]:
        # The others only sharpen a diagnosis, as the update would show their faults too.
        is_coverage = "loss" in lost or "metrics" in lost
        yield Change(now.scenario, None, f"no longer compared: {', '.join(map(str, lost))}", is_coverage)


def difference_between(before: Result, now: Result) -> str:
    if before.stage != now.stage:
        return f"it began at {before.stage}, and now begins at {now.stage}"
    was, ending = before.details.get("ended_by"), now.details.get("ended_by")
    if was and was != ending:
        return f"it was ended by {was}, and now by {ending}"
    sizes = {
        "error": (before.error, now.error, now.bound or 0),
        "update's error": (before.details.get("update_error"), now.details.get("update_error"), 1e-4),
    }
    for name, (old, new, noise) in sizes.items():
        if old is None or new is None:
            if old is not new:
                return f"the {name} went from {old} to {new}"
        elif not math.isclose(old, new, rel_tol=SAME_SIZE, abs_tol=noise):
            return f"the {name} went from {old:.3g} to {new:.3g}"
    return ""
