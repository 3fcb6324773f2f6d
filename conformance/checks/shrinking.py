"""Shrinking a case to the values that matter."""

from collections.abc import Callable

from scenarios.generated.cases import Case, without


def shrunk(case: Case, still_holds: Callable[[Case], bool]) -> Case:
    """A part of `case` for which it holds, and no longer does if any one value is taken away.

    By delta debugging (Zeller and Hildebrandt, 2002), which takes few tries. Each here is a training run.
    """
    tried: list[Case] = []
    size = len(case)
    while case:
        names, before = list(case), case
        for end in range(len(names), 0, -size):  # From the last, since a value may need those before it
            smaller = without(case, names[max(end - size, 0) : end])
            if smaller != case and smaller not in tried:
                tried.append(smaller)
                case = smaller if still_holds(smaller) else case
        if size == 1 and case == before:
            break
        size = max(min(size, len(case)) // 2, 1)
    return case
