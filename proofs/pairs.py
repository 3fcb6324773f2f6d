"""Write the generated cases of the default run: `python -m proofs.pairs`. A test keeps them covering every pair."""

from collections.abc import Iterator
from itertools import combinations, product
from typing import Any

from covertable import make

from scenarios.generated.axes import AXES
from scenarios.generated.cases import PAIRS, Case, holds, normalised, written

VALUES = {name: [key for key, value in axis.values.items() if not value.is_slow] for name, axis in AXES.items()}
Pair = tuple[tuple[str, str], tuple[str, str]]


def constraints() -> Iterator[dict[str, Any]]:
    for name, keys in VALUES.items():
        for key in keys:
            for other, values in AXES[name].values[key].only_with.items():
                either = [
                    {"operator": "ne", "left": name, "value": key},
                    {"operator": "in", "left": other, "values": list(values)},
                ]
                yield {"operator": "or", "conditions": either}


def case_with(values: dict[str, str]) -> Case | None:
    """One that has them all, if they can go together."""
    for name, key in values.items():
        for other, allowed in AXES[name].values[key].only_with.items():
            if other not in values:
                tries = (case_with(values | {other: each}) for each in allowed)
                return next((case for case in tries if case is not None), None)
            if not holds({other: allowed}, values):
                return None
    return normalised(values)


def uncovered(cases: list[Case]) -> list[Pair]:
    points = [[(name, case.get(name, axis.default)) for name, axis in AXES.items()] for case in cases]
    covered = {pair for point in points for pair in combinations(point, 2)}
    pairs = (
        ((one, first), (other, second))
        for one, other in combinations(VALUES, 2)
        for first, second in product(VALUES[one], VALUES[other])
    )
    return [pair for pair in pairs if pair not in covered and case_with(dict(pair)) is not None]


if __name__ == "__main__":
    cases = [normalised(row) for row in make(VALUES, constraints=list(constraints()))]
    PAIRS.write_text("".join(f"{written(case)}\n" for case in cases), encoding="utf-8")
    print(f"{len(cases)} cases, which leave out {len(uncovered(cases))} pairs.")
