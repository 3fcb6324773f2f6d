"""What is logged of tools, under TRL's names."""

from collections.abc import Sequence
from statistics import fmean

CALLS, FAILURES = "tools/call_frequency", "tools/failure_frequency"


def tool_counts(calls: Sequence[int], failures: Sequence[int]) -> dict[str, float]:
    """For each of one rank's episodes. The means of these over the ranks go to `with_tool_frequencies`."""
    return {CALLS: fmean(calls), FAILURES: fmean(failures)}


def with_tool_frequencies(logged: dict[str, float]) -> dict[str, float]:
    """Failures are a fraction of the calls."""
    return logged | {FAILURES: logged[FAILURES] / (logged[CALLS] or 1)}
