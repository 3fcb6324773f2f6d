"""Sequence packing with prefix sharing: laying completions out in rows of a fixed shape, on the host.

A row holds each prompt once, followed by its completions:

    tokens     p0 p1 | p2 a0 a1 | p2 b0 | pad
    positions   0  1 |  2  3  4 |  2  3 |   0
    predicts         | a0 a1 a2 | b0 b1 |

Each completion starts from the last token of the prompt, so no two completions are predicted from one position.
What all the prompts begin with, such as a system message, stands once at the start of the row.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from operator import eq

import torch
from torch import Tensor

from ..ops import pad_to
from ..types import PackedRow
from .buckets import RowShape

PADDING = -1  # The segment of padding, which sees only itself
NOWHERE = -2  # The segment of unused history, which nothing sees
SHARED = -3  # The segment of the prompts' common prefix, which all see

GROUPS_IN_VIEW = 16  # That a row is filled from, so that planning takes linear time

Tokens = Sequence[int]


@dataclass
class RowPlan:
    """The indices of a row's completions, in runs that share a prompt."""

    runs: list[list[int]] = field(default_factory=list)
    tokens: int = 0
    targets: int = 0

    @property
    def completions(self) -> list[int]:
        return [index for run in self.runs for index in run]

    def passes(self, flat: Sequence[bool]) -> int:
        """A row of `flat` completions alone gets no backward pass."""
        return 1 if all(flat[index] for index in self.completions) else 2


def renumbered(plan: RowPlan, places: Sequence[int]) -> RowPlan:
    return replace(plan, runs=[[places[index] for index in run] for run in plan.runs])


def common_prefix(prompts: Sequence[Tokens]) -> int:
    """The length of what different prompts all begin with, short of the last token of any."""
    first, last = min(map(tuple, prompts)), max(map(tuple, prompts))
    if first == last:
        return 0
    return min(sum(1 for _ in takewhile(bool, map(eq, first, last))), min(map(len, prompts)) - 1)


def plan_rows(
    prompts: Sequence[Tokens], completions: Sequence[Tokens], shape: RowShape, one_per_row: bool = False
) -> list[RowPlan]:
    """Fill rows in order. A group that runs over the end of a row goes on in the next, with its prompt again."""
    rows: list[RowPlan] = []
    for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        row = rows[-1] if rows and not one_per_row else None
        joins = row is not None and prompts[index - 1] == prompt
        needed = len(completion) + (0 if joins else len(prompt) - 1)
        if row is None or row.tokens + needed > shape.tokens or row.targets + len(completion) > shape.targets:
            row, joins, needed = RowPlan(), False, len(completion) + len(prompt) - 1
            rows.append(row)
        if not joins:
            row.runs.append([])
        row.runs[-1].append(index)
        row.tokens += needed
        row.targets += len(completion)
    return rows


def plan_fewest_rows(
    prompts: Sequence[Tokens], completions: Sequence[Tokens], shape: RowShape, one_per_row: bool = False
) -> list[RowPlan]:
    in_order = plan_rows(prompts, completions, shape, one_per_row)
    return in_order if one_per_row else min(in_order, plan_by_size(prompts, completions, shape), key=len)


def plan_cheapest(
    prompts: Sequence[Tokens],
    completions: Sequence[Tokens],
    flat: Sequence[bool],
    shape: RowShape,
    one_per_row: bool,
    is_padded: bool,
) -> list[RowPlan]:
    """`flat` completions get rows of their own, if that saves work."""

    def rows_of(kind: bool) -> list[RowPlan]:
        places = [index for index, each in enumerate(flat) if each == kind]
        rows = plan_fewest_rows([prompts[n] for n in places], [completions[n] for n in places], shape, one_per_row)
        return [renumbered(row, places) for row in rows]

    def cost(rows: list[RowPlan]) -> int:
        return sum(row.passes(flat) * (shape.tokens if is_padded else row.tokens) for row in rows)

    mixed = plan_fewest_rows(prompts, completions, shape, one_per_row)
    return min(mixed, rows_of(False) + rows_of(True), key=cost) if len(set(flat)) > 1 else mixed


def plan_by_size(prompts: Sequence[Tokens], completions: Sequence[Tokens], shape: RowShape) -> list[RowPlan]:
    """Fill each row with the largest groups that fit whole, and then with the most that fits of another."""

    def length(index: int) -> int:
        return len(completions[index])

    def fitting(group: list[int], row: RowPlan) -> list[int]:
        run, room = [], min(shape.tokens - row.tokens - len(prompts[group[0]]) + 1, shape.targets - row.targets)
        for index in group:
            if length(index) <= room:
                run.append(index)
                room -= length(index)
        return run if run or row.runs else group[:1]

    groups = [sorted(run, key=length, reverse=True) for _, run in groupby(range(len(prompts)), prompts.__getitem__)]
    rows = [RowPlan()]
    while groups:
        row = rows[-1]
        offers = [(fitting(group, row), position) for position, group in enumerate(groups[:GROUPS_IN_VIEW])]
        run, position = max(offers, key=lambda offer: (offer[0] == groups[offer[1]], sum(map(length, offer[0]))))
        if not run:
            rows.append(RowPlan())
            continue
        row.runs.append(run)
        row.targets += sum(map(length, run))
        row.tokens += sum(map(length, run)) + len(prompts[run[0]]) - 1
        groups[position] = [index for index in groups[position] if index not in run]
        if not groups[position]:
            del groups[position]
    return rows


def build_row(
    plan: RowPlan,
    prompts: Sequence[Tokens],
    completions: Sequence[Tokens],
    shape: RowShape,
    reads_last: bool = False,
    shared: int = 0,
) -> PackedRow:
    """With `reads_last`, a completion's last token is an input too, which predicts nothing. The plan must have room.

    The first `shared` tokens of all the prompts are the same.
    """
    prefix = prompts[plan.runs[0][0]][:shared] if plan.runs else ()
    tokens = [(token, position, SHARED, SHARED) for position, token in enumerate(prefix)]  # And the segment and parent
    logit_indices: list[int] = []
    for run in plan.runs:
        *before, last = prompts[run[0]]
        parent = 2 * run[0]
        tokens += [(token, position, parent, parent) for position, token in enumerate(before[shared:], shared)]
        for index in run:
            inputs = [last, *completions[index]][: None if reads_last else -1]
            logit_indices += range(len(tokens), len(tokens) + len(completions[index]))
            tokens += [(token, position, 2 * index + 1, parent) for position, token in enumerate(inputs, len(before))]
    tokens += [(0, 0, PADDING, PADDING)] * (shape.tokens - len(tokens))
    ids_N, positions_N, segments_N, parents_N = (torch.tensor(column) for column in zip(*tokens, strict=True))
    targets = [token for index in plan.completions for token in completions[index]]
    return PackedRow(
        ids_N,
        positions_N,
        segments_N,
        parents_N,
        *block_histories(segments_N, parents_N, shape),
        pad_to(torch.tensor(logit_indices, dtype=torch.long), shape.targets),
        pad_to(torch.tensor(targets, dtype=torch.long), shape.targets),
    )


def block_histories(segments_N: Tensor, parents_N: Tensor, shape: RowShape) -> tuple[Tensor, Tensor]:
    """The earlier tokens that each block sees. Only the group of its first token can have begun before it."""
    if not shape.history:
        none_KH = segments_N.new_zeros(shape.tokens // shape.block, 0)
        return none_KH, none_KH.clone()
    indices, segments = [], []
    for start in range(0, shape.tokens, shape.block):
        earlier = segments_N[:start]
        seen = (earlier == segments_N[start]) | (earlier == parents_N[start]) | (earlier == SHARED)
        seen &= earlier != PADDING
        indices.append(pad_to(seen.nonzero()[:, 0], shape.history))
        segments.append(pad_to(earlier[seen], shape.history, value=NOWHERE))
    return torch.stack(indices), torch.stack(segments)
