"""Results as lines of text."""

import shlex
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from grpo_runtime.terminal import printable
from scenarios import CATALOGUE
from scenarios.generated.cases import written
from scenarios.kinds import Generated

from ..api.lookup import scenario_named
from ..api.results import Change, Result
from ..api.text import LONGEST_MESSAGE, shortened
from .coverage import CHECKED, IN_PART, NOT_CHECKED, Coverage
from .item import BOTH, DROP_K, OF_THE_COMMAND

ID_WIDTH = max(map(len, CATALOGUE))
TABLE_HEADING = f"{'scenario':{ID_WIDTH}}  {'status':11}  {'stage':10}  {'error':>7}  {'bound':>7}  {'time':>6}"
TRACEBACK_LINES = 16
LONGEST_REMEDY = 150


def heading(facts: Mapping[str, str]) -> str:
    return printable("".join(f"{name + ':':9} {text}\n" for name, text in facts.items())) + f"\n{TABLE_HEADING}"


def number(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.1e}"


def table_row(result: Result, earlier: Iterable[Result] = ()) -> str:
    is_bad = result.status in ("fail", "error")
    row = f"{result.scenario:{ID_WIDTH}}  {result.status.upper() if is_bad else result.status:11}  "
    if result.status == "unsupported" or not result.has_run:  # On one line, as there may be many
        return printable(row + " ".join(result.message.split())[:300])
    row += f"{result.stage or '':10}  {number(result.error):>7}  {number(result.bound):>7}  {result.seconds:5.1f}s"
    smallest = result.details.get("smallest") if is_bad else None
    if first := smallest and next((each for each in earlier if each.details.get("smallest") == smallest), None):
        return printable(f"{row}  as {first.scenario}")  # One fault may fail a hundred generated cases.
    notes = [f"Expected: {scenario_named(result.scenario).claim}"] if result.status == "fail" else []
    notes += [result.message, *not_checked_notes(result)]
    notes += [f"Likely cause: {result.cause}"] if result.cause and (result.status == "fail" or smallest) else []
    lines = [
        line for note in notes for line in textwrap.wrap(shortened(note, LONGEST_MESSAGE), 110, break_long_words=False)
    ]
    if result.status == "error":
        trace = str(result.details.get("traceback", "")).splitlines()
        newest_first = bool(trace) and "most recent call first" in trace[0]
        lines += [line[:300] for line in (trace[:TRACEBACK_LINES] if newest_first else trace[-TRACEBACK_LINES:])]
    if is_bad and result.rerun:
        lines.append(f"Rerun: {result.rerun}")
    return printable("\n    ".join([row, *lines]))


def not_checked_notes(result: Result) -> list[str]:
    """Of a pass. The message of an unsupported scenario says the same."""
    parts = result.not_checked if result.status == "pass" else {}
    return [f"Not checked ({part}): {reason}" for part, reason in parts.items()]


def coverage_summary(coverage: list[Coverage]) -> str:
    """The gaps, by what would close them. A topic's name alone stands for all its kinds."""
    gaps: dict[tuple[str, str], list[Coverage]] = defaultdict(list)
    for each in coverage:
        if each.status != CHECKED:
            gaps[each.status, remedy_of(each)].append(each)
    lines = ["Kinds of fault:"]
    for status in (CHECKED, IN_PART, NOT_CHECKED):
        if status == CHECKED:
            rows = [counted([each for each in coverage if each.status == CHECKED], coverage)]
        else:
            rows = [
                f"{counted(kinds, coverage) if is_brief(status, remedy) else named(kinds, coverage)} -> {remedy}"
                for (its_status, remedy), kinds in gaps.items()
                if its_status == status
            ]
        for row in filter(None, rows):
            lines += textwrap.wrap(
                row, 114, initial_indent=f"  {status:13}", subsequent_indent=" " * 17, break_on_hyphens=False
            )
    return printable("\n".join(lines))


def is_brief(status: str, remedy: str) -> bool:
    """What the command itself left out is counted and not named, but for a kind that only --full checks."""
    return remedy in (DROP_K, BOTH) or (status == IN_PART and remedy in OF_THE_COMMAND)


def remedy_of(kind: Coverage) -> str:
    """The one that does most. The page and the JSON have them all."""
    return textwrap.shorten(kind.remedies[0], LONGEST_REMEDY)


def by_topic(kinds: Iterable[Coverage]) -> dict[str, list[Coverage]]:
    topics = defaultdict(list)
    for each in kinds:
        topics[each.topic].append(each)
    return topics


def counted(kinds: list[Coverage], coverage: list[Coverage]) -> str:
    whole = by_topic(coverage)
    return ", ".join(
        topic if some == whole[topic] else f"{topic} ({len(some)}/{len(whole[topic])})"
        for topic, some in by_topic(kinds).items()
    )


def named(kinds: list[Coverage], coverage: list[Coverage]) -> str:
    whole = by_topic(coverage)
    return "; ".join(
        topic if some == whole[topic] else f"{topic}: {', '.join(each.kind for each in some)}"
        for topic, some in by_topic(kinds).items()
    )


def unmet_row(name: str, kinds: list[Coverage]) -> str:
    gaps = "".join(f"\n    {each.kind} -> {remedy_of(each)}" for each in kinds)
    return printable(f"--require {name} is not met. Not checked:{gaps}")


def change_row(change: Change) -> str:
    place = f" (at {change.stage})" if change.stage else ""
    return printable(f"{change.scenario:{ID_WIDTH}}  {'FAIL' if change.fails else '':4}  {change.text}{place}")


def rerun_command(subject: str, scenario_id: str, flags: Sequence[str] = (), smallest: str | None = None) -> str:
    """`smallest` is the least of a generated case that fails."""
    if scenario_id not in CATALOGUE and isinstance(scenario := scenario_named(scenario_id), Generated):
        return shlex.join(["grpo-check", subject, "--case", smallest or written(scenario.case), *flags])
    # -k matches parts of ids, so longer ids that begin with this one are ruled out.
    longer = {
        each[: len(scenario_id) + 1] for each in CATALOGUE if each.startswith(scenario_id) and each != scenario_id
    }
    expression = " and not ".join([scenario_id, *sorted(longer)])
    full = ["--full"] * scenario_named(scenario_id).full_only
    return shlex.join(["grpo-check", subject, "-k", expression, *full, *flags])
