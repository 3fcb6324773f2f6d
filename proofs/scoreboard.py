"""The scoreboard of other people's trainers. `python -m proofs.scoreboard REPORT...` takes in whole checks' reports.

What the page needs of each is kept in `scoreboard.json`, so that one trainer can be checked again without the others.
A whole check's report may be followed by those of scenarios that were rerun.
"""

import json
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from conformance.api.known_failures import SHIPPED, read_known
from conformance.api.results import Result
from conformance.api.versions import DISTRIBUTIONS, TITLES
from conformance.reporting.coverage import coverage_of, items_of, kind_id
from scenarios import CATALOGUE
from scenarios.fault_kinds import kinds_of
from scenarios.generated.axes import AXES

ROOT, SUMMARIES = Path(__file__).parent.parent, Path(__file__).with_suffix(".json")
PAGE, README = ROOT / "docs/tables/scoreboard.md", ROOT / "README.md"
IN_THE_README = re.compile(r"^\| Trainer \|.*?(?=\n\n)", re.MULTILINE | re.DOTALL)
MARKS = {"checked": "ok", "in part": "part", "not checked": "·"}
# A fault that shows in one of these is worked around in the scenarios of this kind.
WORKED_AROUND = {
    "defaults/gradient-clipping": ["objective/gradient-clipping"],
    "defaults/dr-grpo": ["objective/gradient-scale"],
    "defaults/filters": ["sampling/sampling-filters"],
    "defaults/sampling": ["masks/stop-tokens"],
}
INTRODUCTION = """# Scoreboard

Each trainer ran [its own loop](../guide/trainers.md) on tiny models, on 2 CPU cores.
`python -m proofs.scoreboard` writes this page from the reports.

It is not a ranking. A trainer that has more features, or of which less was replaced, meets more scenarios and so more
faults. Nothing here ran on a GPU.

A crash, a wrong logged value and a wrong gradient each count as one fault, so read what each is. Some are shared:
most of Unsloth's are in code that it takes from TRL, and experts that are lost on a resume are transformers' doing.
"""


class Fault(NamedTuple):
    link: str  # To its reproduction
    reasons: list[str]
    kinds: list[str]  # The one that it is shown under comes first.
    raises: bool


def summary_of(report: dict[str, Any], *reruns: dict[str, Any]) -> dict[str, Any]:
    """A rerun's results take the place of the whole check's."""
    results = {each["scenario"]: Result(**each) for part in (report, *reruns) for each in part["results"]}
    statuses = Counter(result.status for result in results.values())
    if report["expression"] or any(part["stopped_by"] or part["bf16"] or part["caveat"] for part in (report, *reruns)):
        raise ValueError(f"The report of {report['subject']} is not of a whole check of the tested release in fp32.")
    if statuses["fail"] or statuses["error"]:
        raise ValueError(f"{report['subject']} has failures that are not explained. Check it with --known.")
    is_full = CATALOGUE.keys() <= results.keys()
    coverage = coverage_of(items_of(results.values(), is_full=is_full))
    return {
        **{name: (report, *reruns)[-1][name] for name in ("versions", "replaced", "declared")},
        "full": is_full,
        "statuses": dict(sorted(statuses.items())),
        "kinds": {kind.id: kind.status for kind in coverage if kind.checked_by},
    }


@cache
def summaries() -> dict[str, Any]:
    kept = json.loads(SUMMARIES.read_text())
    return {trainer: kept[trainer] for trainer in TITLES if trainer in kept}


def version_of(trainer: str) -> str:
    return summaries()[trainer]["versions"][DISTRIBUTIONS[trainer]]


@cache
def faults_of(trainer: str) -> list[Fault]:
    """Entries of the known failures that share a reproduction are one fault, of the kind of the first."""
    release = ".".join(version_of(trainer).split(".")[:2])
    faults: dict[str, Fault] = {}
    for scenario, known in read_known(SHIPPED / f"{trainer}-{release}.yaml").items():
        link = link_to_trl(scenario) if trainer == "trl" else link_to_function(trainer, known.fault)
        fault = faults.setdefault(link, Fault(link, [], [], known.stage == "run"))
        fault.reasons.append(known.reason)
        fault.kinds.extend([kind_of(scenario, known.stage), *WORKED_AROUND.get(scenario, ())])
    return list(faults.values())


def kind_of(scenario: str, stage: str | None) -> str:
    topic, _, name = scenario.partition("/")
    if scenario in CATALOGUE:
        return kind_id(topic, kinds_of(scenario)[0].name)
    axis = AXES[name.rpartition(",")[2].partition("=")[0]]
    return kind_id("metrics", "logged values") if stage == "metrics" else kind_id(axis.topic, axis.about)


def link_to_trl(scenario: str) -> str:
    headings = re.findall("^## (.*)", (ROOT / "docs/guide/trl.md").read_text(), re.MULTILINE)
    heading = next(each for each in headings if f"`{scenario}`" in each)
    return "../guide/trl.md#" + re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def link_to_function(trainer: str, fault: str) -> str:
    lines = (ROOT / f"reproductions/of_{trainer}.py").read_text().splitlines()
    return f"../../reproductions/of_{trainer}.py#L{lines.index(f'def fault_{fault}() -> None:') + 1}"


def table(head: Sequence[str], rows: Any) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [head, ["---"] * len(head), *rows])


def totals() -> str:
    def row(trainer: str, counts: Counter[str]) -> list[Any]:
        topics = sorted({fault.kinds[0].partition("/")[0] for fault in faults_of(trainer)})
        judged, faults = counts["pass"] + counts["known"], len(faults_of(trainer))
        return [f"{TITLES[trainer]} {version_of(trainer)}", judged, counts["pass"], faults, ", ".join(topics)]

    rows = (row(trainer, Counter(summary["statuses"])) for trainer, summary in summaries().items())
    return table(["Trainer", "Scenarios judged", "Passed", "Faults", "In"], rows)


def kind_rows() -> Iterator[list[str]]:
    for kind in coverage_of(items_of([])):
        cells = [
            " ".join(f"[**✗**]({fault.link})" for fault in faults_of(trainer) if kind.id == fault.kinds[0])
            or " ".join(f"[(✗)]({fault.link})" for fault in faults_of(trainer) if kind.id in fault.kinds)
            or MARKS[summary["kinds"].get(kind.id, "not checked")]
            for trainer, summary in summaries().items()
        ]
        if set(cells) != {MARKS["not checked"]}:
            yield [f"{kind.topic}: {kind.kind}", *cells]


def convention_rows() -> Iterator[list[str]]:
    declared = [summary["declared"] for summary in summaries().values()]
    for name in sorted({name for each in declared for name in each} - {"fixed", "options", "model_config"}):
        yield [f"`{name}`", *(f"`{each[name]}`" if name in each else "" for each in declared)]


def section_of(trainer: str, summary: dict[str, Any]) -> Iterator[str]:
    beside = (
        f"{name} {number}"
        for name, number in summary["versions"].items()
        if name not in (DISTRIBUTIONS[trainer], "grpo-conformance")
    )
    command = f"grpo-check {trainer} --known {trainer}{' --full' * summary['full']}"
    yield f"## {TITLES[trainer]} {version_of(trainer)}"
    yield f"`{command}`, with {', '.join(beside)}. {summary['statuses']['unsupported']} scenarios were unsupported."
    yield table(["Replaced, and so not checked", "By"], summary["replaced"].items())
    yield "\n".join(
        f"- {' '.join(dict.fromkeys(fault.reasons))}{' It raises.' * fault.raises} [Reproduction]({fault.link})"
        for fault in faults_of(trainer)
    )


def page() -> str:
    titles = [TITLES[trainer] for trainer in summaries()]
    parts = [
        INTRODUCTION + "\n" + totals(),
        "## Kinds of fault",
        "✗ is a fault, and links to its reproduction. (✗) is one from another row that shows here too, or is worked "
        "around here. `ok` was checked, "
        "`part` was checked in some of its scenarios, "
        "and · was not checked. Kinds that were checked in none of these trainers are left out.",
        table(["Kind", *titles], kind_rows()),
        "## Conventions",
        "These are choices, and each trainer is held to its own. [Check a variant](../guide/variants.md#conventions) "
        "explains each. An empty cell has the reference's.",
        table(["Convention", *titles], convention_rows()),
        *(part for trainer, summary in summaries().items() for part in section_of(trainer, summary)),
    ]
    return "\n\n".join(parts) + "\n"


def readme() -> str:
    return IN_THE_README.sub(lambda _: totals(), README.read_text(), count=1)


if __name__ == "__main__":
    reports = defaultdict(list)
    for report in (json.loads(Path(path).read_bytes()) for path in sys.argv[1:]):
        reports[report["subject"]].append(report)
    kept = json.loads(SUMMARIES.read_text()) | {trainer: summary_of(*each) for trainer, each in reports.items()}
    SUMMARIES.write_text(json.dumps(kept, indent=1) + "\n")
    PAGE.write_text(page())
    README.write_text(readme())
