"""Write the generated cases of the default run: `python -m proofs.pairs`. A test keeps them covering every pair.

A case keeps its number, as users' baselines have it, so this only adds cases for the pairs that none has yet.
"""

import random
from collections import Counter
from itertools import combinations, product

from scenarios.generated.axes import AXES
from scenarios.generated.cases import PAIRS, Case, holds, normalised, pairwise, written

Choice = tuple[str, str]  # An axis and one of its values
Pair = frozenset[Choice]

CHOICES = {name: [(name, key) for key, each in axis.values.items() if not each.is_slow] for name, axis in AXES.items()}
CANDIDATES = 12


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


def pairs_in(case: Case) -> set[Pair]:
    return set(map(frozenset, combinations([(name, case.get(name, axis.default)) for name, axis in AXES.items()], 2)))


def uncovered(cases: list[Case]) -> set[Pair]:
    every = {frozenset(pair) for axes in combinations(CHOICES.values(), 2) for pair in product(*axes)}
    return {pair for pair in every.difference(*map(pairs_in, cases)) if case_with(dict(pair)) is not None}


def candidate(first: Pair, wanted: set[Pair], generator: random.Random) -> Case:
    """Each further axis takes the value that adds the most pairs (AETG: Cohen, Dalal, Fredman and Patton, 1997)."""
    values = dict(sorted(first))
    for name in generator.sample(list(AXES), len(AXES)):
        gains = {each: sum(frozenset((each, other)) in wanted for other in values.items()) for each in CHOICES[name]}
        # Where none adds a pair, the default keeps the case quick.
        best_first = sorted(gains, key=lambda each: -gains[each] * (1 + generator.random() / 100))
        values = next(each for key in best_first if case_with(each := dict([key]) | values) is not None)
    return normalised(values)


def with_pair_moved(pair: Pair, cases: list[Case], counts: Counter[Pair]) -> bool:
    """Give it to a case that loses no pair which only it has."""
    for index, case in enumerate(cases):
        whole = {name: case.get(name, axis.default) for name, axis in AXES.items()}
        replaced = [(name, whole[name]) for name, key in pair if whole[name] != key]
        if any(counts[frozenset((old, other))] == 1 for old in replaced for other in whole.items() if other != old):
            continue
        if changed := case_with(whole | dict(pair)):
            counts.subtract(pairs_in(case))
            counts.update(pairs_in(changed))
            cases[index] = changed
            return True
    return False


def compacted(fixed: list[Case], added: list[Case]) -> list[Case]:
    """The last cases of a greedy search have a few pairs each, which the others have room for."""
    counts = Counter(pair for case in fixed + added for pair in pairs_in(case))
    for index in reversed(range(len(added))):
        case = added.pop(index)
        own = (pair for pair in sorted(pairs_in(case), key=sorted) if counts[pair] == 1)
        if all(with_pair_moved(pair, added, counts) for pair in own) and all(
            counts[each] > 1 for each in pairs_in(case)
        ):
            counts.subtract(pairs_in(case))
        else:
            added.insert(index, case)
    return added


def covering(cases: list[Case]) -> list[Case]:
    added, wanted, generator = list[Case](), uncovered(cases), random.Random(0)
    while wanted:
        # The pairs of the axes with most values need a case each, so those come first.
        hardest = sorted(wanted, key=lambda pair: (-sum(len(CHOICES[name]) for name, _ in pair), sorted(pair)))
        tries = [candidate(first, wanted, generator) for first in generator.choices(hardest[:100], k=CANDIDATES)]
        added.append(max(tries, key=lambda case: len(pairs_in(case) & wanted)))
        wanted -= pairs_in(added[-1])
    return cases + compacted(cases, added)


if __name__ == "__main__":
    PAIRS.write_text("".join(f"{written(case)}\n" for case in covering(pairwise())), encoding="utf-8")
