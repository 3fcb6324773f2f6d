"""Cases. Each maps axes to values, leaves out those at their default, and is written as `axis=value,axis=value`."""

import random
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from functools import cache
from pathlib import Path

from .axes import AXES
from .axis import Condition

Case = Mapping[str, str]

PAIRS = Path(__file__).with_name("pairs.txt")
PLAIN = "plain"  # The case with every axis at its default
# Of an axis in a drawn case. Most values are limited to some others, and half would leave few of those.
CHANCE_OF_CHANGE, CHANCE_OF_SLOW = 0.55, 0.1


def holds(condition: Condition, case: Case) -> bool:
    return all(case.get(name, AXES[name].default) in values for name, values in condition.items())


def normalised(case: Case) -> Case:
    """Without defaults, or values that the rest of the case gives no effect."""
    kept: dict[str, str] = {}
    for name, axis in AXES.items():
        if case.get(name, axis.default) != axis.default and holds(axis.values[case[name]].only_with, kept):
            kept[name] = case[name]
    return kept


def without(case: Case, names: Iterable[str]) -> Case:
    return normalised({**case, **{name: AXES[name].default for name in names}})


def completed(case: Case) -> Case:
    """With the first of the values that its own are limited to."""
    whole = dict(case)
    for name in reversed(AXES):
        for other, values in AXES[name].values[whole.get(name, AXES[name].default)].only_with.items():
            if not holds({other: values}, whole) and other not in case:
                whole[other] = values[0]
    return {name: whole[name] for name in AXES if whole.get(name, AXES[name].default) != AXES[name].default}


def written(case: Case) -> str:
    return ",".join(f"{name}={value}" for name, value in case.items()) or PLAIN


def described(case: Case) -> str:
    texts = [f"{AXES[name].values[value].text} ({name}={value})" for name, value in case.items()]
    return " and ".join(filter(None, [", ".join(texts[:-1]), *texts[-1:]]))


def parsed_condition(text: str) -> Condition:
    """Written as a case is. An axis may have several values, as in `a|b`, or stand alone for all but its default."""
    if not text.strip(", "):
        raise ValueError(f"The case is empty. That with every axis at its default is {PLAIN!r}.")
    condition = {}
    for part in text.replace(",", " ").split() if text.strip() != PLAIN else ():
        name, has_value, values = part.partition("=")
        check_among(name, AXES, "axis")
        if name in condition:
            raise ValueError(f"The axis {name} is given twice.")
        condition[name] = tuple(values.split("|") if has_value else list(AXES[name].values)[1:])
        for value in condition[name]:
            check_among(value, AXES[name].values, f"value of {name}")
    return condition


def check_among(name: str, names: Iterable[str], kind: str) -> None:
    if name not in names:
        near = get_close_matches(name, names, 1)
        hint = f"Did you mean {near[0]}?" if near else f"There are {', '.join(names)}."
        raise ValueError(f"{name!r} is no {kind}. {hint}")


def smallest_case(condition: Condition) -> Case:
    case = completed({name: values[0] for name, values in condition.items()})
    for name, value in case.items():
        for other, values in AXES[name].values[value].only_with.items():
            if not holds({other: values}, case):
                raise ValueError(f"{name}={value} goes only with {other}={'|'.join(values)}.")
    return case


def parsed(text: str) -> Case:
    return smallest_case(parsed_condition(text))


@cache
def pairwise() -> list[Case]:
    """Every pair of values that can go together is in one of these. `python -m proofs.pairs` writes them."""
    return list(map(parsed, PAIRS.read_text(encoding="utf-8").splitlines()))


def slow_cases() -> Iterator[Case]:
    for name, axis in AXES.items():
        yield from (completed({name: key}) for key, value in axis.values.items() if value.is_slow)


def drawn(seed: int, index: int) -> Case:
    case: dict[str, str] = {}
    for name, axis in AXES.items():
        # A generator for each axis, so that a new axis leaves the others as they were drawn
        draw = random.Random(f"{seed} {index} {name}").random
        may_be_slow = draw() < CHANCE_OF_SLOW and not any(AXES[each].values[case[each]].is_slow for each in case)
        values = [
            key for key, value in axis.values.items() if holds(value.only_with, case) and may_be_slow >= value.is_slow
        ]
        if len(values) > 1 and draw() < max(CHANCE_OF_CHANGE, 1 - 2 / len(values)):
            case[name] = values[1 + int(draw() * (len(values) - 1))]
    return case
