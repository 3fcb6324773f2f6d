"""What the generated scenarios of a check have covered: each axis is a kind of fault."""

from collections.abc import Iterable, Iterator

from scenarios.generated.axes import AXES
from scenarios.generated.catalogue import NAMED

from ..api.results import Result
from .item import DROP_K, Item

UNREACHED = "fix what keeps the generated cases from passing"


def axis_items(results: Iterable[Result], has_k: bool) -> Iterator[Item]:
    checked: set[str] = set()
    gaps: dict[str, dict[str, str]] = {}
    for result in results:
        # In a case that fails, the other values could hide a second fault.
        shown = {"pass": "case", "fail": "smallest"}.get(result.status, "")
        checked.update(str(result.details.get(shown, "")).split(","))
        if result.status == "pass" and "case" in result.details and (reason := result.not_checked.get("metrics")):
            yield Item("metrics", "logged values", False, "fix the known failures", result.scenario, reason)
        gaps |= result.details.get("left_out", {})
    unreached = {"reason": "No case that has it was judged.", "remedy": DROP_K if has_k else UNREACHED}
    for name, axis in AXES.items():
        for key, own in axis.values.items():
            value = f"{name}={key}"
            if key == axis.default or (own.is_slow and name in NAMED):
                continue
            # A value that needs another is left out with it, and for its reason.
            needed = (f"{other}={each}" for other, allowed in own.only_with.items() for each in allowed[:1])
            gap = next((gaps[each] for each in (value, *needed) if each in gaps), unreached)
            gap = {"reason": "", "remedy": ""} if value in checked else gap
            yield Item(axis.topic, axis.about, value in checked, gap["remedy"], value, gap["reason"])
