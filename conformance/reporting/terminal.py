"""Results as lines of text."""

import shlex
import textwrap
from collections.abc import Mapping, Sequence

from grpo_runtime.terminal import printable
from scenarios import CATALOGUE

from ..api.results import Change, Result
from ..api.text import LONGEST_MESSAGE, shortened

ID_WIDTH = max(map(len, CATALOGUE))
TABLE_HEADING = f"{'scenario':{ID_WIDTH}}  {'status':11}  {'stage':10}  {'error':>7}  {'bound':>7}  {'time':>6}"
TRACEBACK_LINES = 16


def heading(facts: Mapping[str, str]) -> str:
    return printable("".join(f"{name + ':':10}{text}\n" for name, text in facts.items())) + f"\n{TABLE_HEADING}"


def number(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.1e}"


def table_row(result: Result) -> str:
    is_bad = result.status in ("fail", "error")
    row = f"{result.scenario:{ID_WIDTH}}  {result.status.upper() if is_bad else result.status:11}  "
    if result.status == "unsupported" or not result.has_run:  # On one line, as there may be many
        return printable(row + " ".join(result.message.split())[:300])
    row += f"{result.stage or '':10}  {number(result.error):>7}  {number(result.bound):>7}  {result.seconds:5.1f}s"
    notes = [result.message]
    if result.status == "fail":
        notes = [
            f"Expected: {CATALOGUE[result.scenario].claim}",
            *notes,
            result.cause and f"Likely cause: {result.cause}",
        ]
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


def change_row(change: Change) -> str:
    place = f" (at {change.stage})" if change.stage else ""
    return printable(f"{change.scenario:{ID_WIDTH}}  {'FAIL' if change.fails else '':4}  {change.text}{place}")


def rerun_command(subject: str, scenario_id: str, flags: Sequence[str] = ()) -> str:
    """`-k` matches parts of ids, so longer ids that begin with this one are ruled out."""
    longer = {
        each[: len(scenario_id) + 1] for each in CATALOGUE if each.startswith(scenario_id) and each != scenario_id
    }
    expression = " and not ".join([scenario_id, *sorted(longer)])
    full = ["--full"] * CATALOGUE[scenario_id].full_only
    return shlex.join(["grpo-check", subject, "-k", expression, *full, *flags])
