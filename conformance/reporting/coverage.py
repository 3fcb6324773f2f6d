"""Which kinds of fault a check has looked for, and what would get the others checked."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from scenarios import CATALOGUE
from scenarios.fault_kinds import FAULT_KINDS, FaultKind, kinds_of
from scenarios.kinds import Scenario

from ..api.lookup import topic_of
from ..api.results import Result
from .axes import axis_items
from .item import ADD_FULL, BOTH, DROP_K, OF_THE_COMMAND, Item

CHECKED, IN_PART, NOT_CHECKED = "checked", "in part", "not checked"


@dataclass(frozen=True)
class Gap:
    source: str
    reason: str
    remedy: str


@dataclass(frozen=True)
class Coverage:
    """Of one kind of fault."""

    id: str  # For --require
    topic: str
    kind: str
    is_basic: bool
    status: str
    checked_by: list[str]
    gaps: list[Gap]
    remedies: list[str]  # The one that closes the most gaps first, and those of the command last


def kind_id(topic: str, kind: str) -> str:
    words = re.findall(r"[a-z0-9]+", kind.lower().replace("'", ""))
    return f"{topic}/{'-'.join(words)}"


def coverage_of(items: Iterable[Item]) -> list[Coverage]:
    """Topic by topic, with the basic kinds first."""
    grouped: dict[tuple[str, str], list[Item]] = defaultdict(list)
    for item in items:
        grouped[item.topic, item.kind].append(item)
    topics = list(dict.fromkeys([*FAULT_KINDS, *(topic for topic, _ in grouped)]))
    return sorted(map(summed, grouped.values()), key=lambda each: (topics.index(each.topic), not each.is_basic))


def summed(items: list[Item]) -> Coverage:
    topic, kind = items[0].topic, items[0].kind
    checked_by = list(dict.fromkeys(item.source for item in items if item.is_checked))
    gaps = list(dict.fromkeys(Gap(item.source, item.reason, item.remedy) for item in items if not item.is_checked))
    counts = Counter(gap.remedy for gap in gaps)
    remedies = sorted(counts, key=lambda remedy: (remedy in OF_THE_COMMAND, -counts[remedy]))
    status = NOT_CHECKED if not checked_by else IN_PART if gaps else CHECKED
    is_basic = any(item.is_basic for item in items)
    return Coverage(kind_id(topic, kind), topic, kind, is_basic, status, checked_by, gaps, remedies)


def items_of(results: Iterable[Result], has_k: bool = False, is_full: bool = False) -> list[Item]:
    """All that bears on a check. With no results, every kind is there, and none is checked."""
    by_id = {result.scenario: result for result in results}
    named = [
        item
        for scenario in CATALOGUE.values()
        for item in of_scenario(scenario, by_id.get(scenario.id), has_k, is_full)
    ]
    return [*named, *axis_items(by_id.values(), has_k)]


def of_scenario(scenario: Scenario, result: Result | None, has_k: bool, is_full: bool) -> Iterator[Item]:
    def item(kind: FaultKind, reason: str = "", remedy: str = "") -> Item:
        return Item(topic_of(scenario.id), kind.name, not remedy, remedy, scenario.id, reason, kind.is_basic)

    kinds = kinds_of(scenario.id)
    if result is None:
        remedy = DROP_K if is_full or not scenario.full_only else BOTH if has_k else ADD_FULL
        yield from (item(kind, "It was not chosen.", remedy) for kind in kinds)
    elif result.status == "pass":
        left = dict(result.not_checked)
        for kind in kinds:
            reason = left.pop(kind.stage or "", "")
            yield item(kind, reason, reason and (kind.remedy or result.remedy or reason))
        yield from (item(kinds[0], reason, result.remedy or reason) for reason in left.values())
    elif result.status == "fail":
        for kind in kinds:
            is_hidden = kind.stage not in (None, result.stage)
            yield item(kind, "It failed at another stage.", "fix the failures") if is_hidden else item(kind)
    else:
        yield from (item(kind, result.message, remedy_for(result)) for kind in kinds)


def remedy_for(result: Result) -> str:
    """Of a result that is neither a pass nor a failure."""
    if result.status == "known":  # It would hide a second fault.
        return "fix the known failures"
    if result.status == "error":
        return "fix the errors" if result.has_run else "let the check finish"
    return result.remedy or f"lift the limit ({' '.join(result.message.split()).rstrip('.')})"
