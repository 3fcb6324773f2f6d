"""Laying a batch out in rows of two sizes. Their sums lie close together, so even a small batch fills them."""

from collections.abc import Sequence
from itertools import permutations
from typing import NamedTuple

from .buckets import RowShape
from .pack import RowPlan, Tokens, plan_cheapest, renumbered

# What a row costs beyond its tokens, as tokens: the weights are read, and the gradient added, once for each row.
ROW_OVERHEAD = 32
ROWS_PLANNED_AGAIN = 3  # The last ones, where the unused room is


class Row(NamedTuple):
    shape: RowShape
    plan: RowPlan


def cost_of(rows: Sequence[Row], flat: Sequence[bool]) -> int:
    return sum((row.shape.tokens + ROW_OVERHEAD) * row.plan.passes(flat) for row in rows)


def plan_mixed(
    prompts: Sequence[Tokens],
    completions: Sequence[Tokens],
    flat: Sequence[bool],
    shapes: Sequence[RowShape],
    shared: int = 0,
) -> list[Row]:
    """The larger rows come first. Each row also holds `shared` tokens, which `prompts` are without."""

    def smallest_for(plan: RowPlan) -> RowShape:
        return min(each for each in shapes if shared + plan.tokens <= each.tokens and plan.targets <= each.targets)

    def rows_of(places: list[int], shape: RowShape) -> list[Row]:
        if not places:
            return []
        batch = [prompts[n] for n in places], [completions[n] for n in places], [flat[n] for n in places]
        plans = plan_cheapest(*batch, shape._replace(tokens=shape.tokens - shared), one_per_row=False, is_padded=True)
        return [Row(smallest_for(plan), renumbered(plan, places)) for plan in plans]

    options = []
    for first, second in permutations(shapes):
        rows = rows_of(list(range(len(prompts))), first)
        for kept in range(max(len(rows) - ROWS_PLANNED_AGAIN, 0), len(rows) + 1):
            rest = sorted(index for row in rows[kept:] for index in row.plan.completions)
            options.append(rows[:kept] + rows_of(rest, second))
    return sorted(min(options, key=lambda rows: cost_of(rows, flat)), key=lambda row: -row.shape.tokens)
