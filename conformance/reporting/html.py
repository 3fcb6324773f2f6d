"""The report as one HTML page that needs no script and no other file."""

import math
from collections import defaultdict
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from grpo_runtime.terminal import printable

from ..api.lookup import scenario_named, topic_of
from ..api.results import Result
from .coverage import CHECKED, IN_PART, NOT_CHECKED
from .report import Report, coverage_sentence
from .terminal import by_topic, not_checked_notes, number

# The axis of error over bound, in powers of ten
LOWEST, HIGHEST = -3, 7
MARKS = {"pass": "✓", "fail": "✗", "error": "!", "known": "k", "unsupported": "·"}
# The class and the mark of a kind of fault
COVERAGE_MARKS = {CHECKED: ("checked", "●"), IN_PART: ("part", "◐"), NOT_CHECKED: ("unsupported", "○")}


def rendered(template: Path, **values: Any) -> str:
    """Every value is escaped."""
    loader = FileSystemLoader([template.parent, Path(__file__).parent])
    options: dict[str, Any] = {"undefined": StrictUndefined, "trim_blocks": True, "lstrip_blocks": True}
    environment = Environment(loader=loader, autoescape=True, **options)
    return printable(environment.get_template(template.name).render(number=number, **values))


def html(report: Report) -> str:
    topics: dict[str, list[Result]] = defaultdict(list)
    for result in report.results:
        topics[topic_of(result.scenario)].append(result)
    status, verdict = report.outcome()
    judged = [result for result in report.results if result.has_run]
    return rendered(
        Path(__file__).with_name("page.html"),
        report=report,
        verdict=verdict,
        coverage_sentence=coverage_sentence(report.coverage()),
        conforms=status == 0,
        topics=topics,
        problems=[each for kind in ("fail", "error", "known") for each in judged if each.status == kind],
        graph_runs=graph_runs(report.results),
        claims={result.scenario: scenario_named(result.scenario).claim for result in report.results},
        coverage=by_topic(report.coverage()),
        coverage_marks=COVERAGE_MARKS,
        unmet=report.unmet(),
        not_checked_notes=not_checked_notes,
        ticks={power: percent_of_axis(10.0**power) for power in range(LOWEST + 1, HIGHEST, 2)},
        marks=MARKS,
        position=lambda result: position_of(result.error, result.bound),
        bound_position=percent_of_axis(1),
    )


def percent_of_axis(ratio: float) -> float:
    power = math.log10(ratio) if ratio else LOWEST
    return round(100 * (min(max(power, LOWEST), HIGHEST) - LOWEST) / (HIGHEST - LOWEST), 2)


def position_of(error: float | None, bound: float | None) -> float | None:
    if error is None or bound is None:
        return None
    return percent_of_axis(error / bound if bound and error == error else math.inf if error else 0)


def graph_runs(results: list[Result]) -> dict[str, Any]:
    runs = {}
    for result in results:
        if "compiles" in result.details:
            runs[result.scenario] = result.details
        if "reference" in result.details:
            runs[f"{result.scenario}: the eager reference, for contrast"] = result.details["reference"]
    return runs
