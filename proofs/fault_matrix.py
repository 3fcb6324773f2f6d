"""Run each fault that is planted in the reference against each scenario, and draw which catch which.

python -m proofs.fault_matrix docs/tables/fault-matrix.svg [--by-topic] [--quick]

With --by-topic, a fault meets the scenarios of its own topic and the first of every other.
With --quick, the faults whose own scenario is slow are left out.
"""

import sys
import tempfile
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import median
from xml.sax.saxutils import escape

from scenarios import CATALOGUE

from .forks import FAULTS, faulty
from .screening import QUICK, Fork, catches, on_every_core

CELL, LEFT, TOP = 11, 330, 235
COLOURS = {"own": "#c2231a", "caught": "#2563b8", "missed": "#e6eaee"}
COLUMNS = [name for name in CATALOGUE if any(fault.scenario == name for fault in FAULTS.values()) or name in QUICK]


def topic_of(scenario: str) -> str:
    return scenario.partition("/")[0]


def row_of(by_topic: bool, name: str) -> dict[str, bool]:
    """The slow scenarios run only on the faults that are meant for them, or for their topic if that is sampling."""
    fault = FAULTS[name]
    sampling = [each for each in COLUMNS if each.startswith("sampling/")]
    firsts = [next(group) for _, group in groupby(QUICK, topic_of)]
    quick = [each for each in QUICK if not by_topic or each in firsts or topic_of(each) == topic_of(fault.scenario)]
    columns = sampling if fault.scenario in sampling else dict.fromkeys([*quick, fault.scenario])
    with tempfile.TemporaryDirectory() as folder:
        fork = Fork(faulty(Path(folder), fault).trainer_class)
        return {scenario: catches(scenario, fork) for scenario in columns}


def drawing(rows: dict[str, dict[str, bool]]) -> str:
    columns = [name for name in COLUMNS if any(name in row for row in rows.values())]
    width, height = LEFT + CELL * len(columns) + 10, TOP + CELL * len(rows) + 10
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif">']
    parts.append("<style>text { font-size: 9.5px }</style>")
    parts.append(f'<rect width="{width}" height="{height}" fill="white"/>')
    for index, (kind, text) in enumerate(zip(COLOURS, ("Fails its own scenario", "Fails", "Passes"), strict=True)):
        parts.append(f'<rect x="20" y="{150 + 16 * index}" width="10" height="10" fill="{COLOURS[kind]}"/>')
        parts.append(f'<text x="36" y="{159 + 16 * index}">{text}</text>')
    parts.append('<text x="36" y="207">Blank: not run</text>')
    for column, name in enumerate(columns):
        parts.append(f'<text transform="translate({LEFT + CELL * column + 9} {TOP - 4}) rotate(-90)">{name}</text>')
    for index, (name, row) in enumerate(rows.items()):
        y, x = TOP + CELL * index, LEFT
        parts.append(f'<text x="{LEFT - 4}" y="{y + 9}" text-anchor="end">{escape(name)}</text>')
        intended = FAULTS[name].scenario
        kinds = [
            each in row and ("missed" if not row[each] else "own" if each == intended else "caught") for each in columns
        ]
        for colour, run in groupby(kinds):
            length = CELL * len(list(run))
            if colour:
                parts.append(f'<path d="M{x} {y}h{length - 1}v{CELL - 1}H{x}z" fill="{COLOURS[colour]}"/>')
            x += length
    return "\n".join([*parts, "</svg>\n"])


def main() -> int:
    names = sorted(FAULTS, key=lambda name: COLUMNS.index(FAULTS[name].scenario))
    names = [name for name in names if FAULTS[name].scenario in QUICK or "--quick" not in sys.argv]
    rows = dict(zip(names, on_every_core(partial(row_of, "--by-topic" in sys.argv), names), strict=True))
    Path(sys.argv[1]).write_text(drawing(rows))
    counts = [sum(row.values()) for row in rows.values()]
    missed = [name for name, row in rows.items() if not row[FAULTS[name].scenario]]
    print(
        f"{len(rows)} faults, {sum(map(len, rows.values()))} runs, {len(missed)} missed by their own scenario {missed}."
    )
    print(f"The median fault fails {median(counts):g} scenarios, and {counts.count(1)} fail only one.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
