"""Hold the reports of TRL's releases to the known fixes, and write the table of releases against faults.

python -m proofs.trl_releases          # writes docs/tables/trl-releases.md from reports/trl-*.json
python -m proofs.trl_releases 1.8.0    # exits 1 unless that release fails and passes where it should
"""

import json
import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PLAN = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
MARKS = {"pass": "ok", "fail": "**✗**", "known": "**✗**", "error": "**!**", "unsupported": "·"}
PAGE = Path(__file__).parent.parent / "docs/tables/trl-releases.md"
INTRODUCTION = """# TRL's releases

`nox -s conformance-trl` checks each release in [a pinned environment](../../proofs/trl_releases.toml), and
`python -m proofs.trl_releases` writes this page from the reports.

## Results

✗ fails, ! raises, and · is unsupported. A release without `dapo` runs `grpo` where the scenario is about something
else. Most scenarios that only one release fails are left out, since one fault makes 0.22.1 fail nearly all. So are
generated cases, and scenarios that have not been run on every release. The newest release's faults are
[all listed](../guide/trl.md).
"""


def results_of(release: str, folder: Path = Path("reports")) -> dict[str, Any]:
    report = json.loads((folder / f"trl-{release}.json").read_text())
    if report["versions"]["trl"] != release:
        raise ValueError(f"The report of {release} was made with TRL {report['versions']['trl']}.")
    return {result["scenario"]: result for result in report["results"]}


def surprises(release: str, results: dict[str, Any]) -> Iterator[str]:
    for fix in PLAN["fixes"]:
        if release in fix["releases"] and (result := results.get(fix["scenario"])):
            expected = f"fail at {fix['stage']}" if release == fix["releases"][0] else "pass"
            found = f"fail at {result['stage']}" if result["status"] == "fail" else result["status"]
            if found != expected:
                yield f"TRL {release} should {expected} in {fix['scenario']}, but the result is: {found}."


def table() -> str:
    results = {release: results_of(release) for release in PLAN["releases"]}
    newest = list(results.values())[-1]
    rows = [["Scenario", *results], ["---"] * (len(results) + 1)]
    for scenario in (name for name in newest if all(name in each for each in results.values())):
        statuses = [each[scenario]["status"] for each in results.values()]
        failures = sum(status not in ("pass", "unsupported") for status in statuses)
        if failures > 1 or any(fix["scenario"] == scenario for fix in PLAN["fixes"]):
            rows.append([f"`{scenario}`", *map(MARKS.__getitem__, statuses)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def page(results: str) -> str:
    lines = [INTRODUCTION, results, "", "## Fixes", "", "The session requires the suite to tell each pair apart.", ""]
    lines += ["| Fault | Scenario | Last faulty | First fixed |", "| --- | --- | --- | --- |"]
    lines += [f"| {fix['fault']} | `{fix['scenario']}` | {' | '.join(fix['releases'])} |" for fix in PLAN["fixes"]]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    if len(sys.argv) > 1:
        sys.exit("\n".join(surprises(sys.argv[1], results_of(sys.argv[1]))) or 0)
    PAGE.write_text(page(table()))
