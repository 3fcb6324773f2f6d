"""Samples packed into rows on the device, and the way between a row's slots and its samples."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils._pytree import tree_map

from ..algorithm.objective import Credit, TokenValues
from ..backends import Backend
from ..ops import pad_to
from ..packing.pack import Row, RowPlan, build_row, plan_fewest_rows
from ..packing.planner import RowPlanner
from ..parallel.process_group import Ranks
from ..rollout.generate import Sample


@dataclass
class DeviceRow:
    samples: list[Sample]
    places: list[int]  # Of those, in the rank's share of the part
    temperature: float
    most_completions: int  # That a row of this shape can hold
    knows_sampler: bool
    row: Row
    old_log_probs_T: Tensor
    ref_log_probs_T: Tensor
    has_old: bool = False

    def slot_values(self, by_sample: Iterable[Sequence[float]]) -> Tensor:
        values = [value for values in by_sample for value in values]
        return pad_to(torch.tensor(values, dtype=torch.float32), len(self.row.slots_T))

    def credit(self, whole_completions: bool) -> Credit:
        """On the host, from the samples as they now stand."""
        columns = []
        for owner, sample in enumerate(self.samples):
            length = len(sample.counted)
            weighted = [place == 0 for place in range(length)] if whole_completions else sample.counted
            columns.append(
                (
                    [sample.advantage] * length,
                    [sample.token_weight * flag for flag in weighted],
                    sample.counted,
                    sample.chosen or [True] * length,
                    [sample.bonus_weight * flag for flag in sample.in_bonus],
                    [owner] * length,
                    sample.sampler_log_probs or [0] * length,
                )
            )
        return Credit(*(self.slot_values(each[kind] for each in columns) for kind in range(len(Credit._fields))))


@dataclass
class Part:
    """Samples that are trained on together. Every rank knows them all, and holds the rows of its own share."""

    samples: list[Sample]
    rows: list[DeviceRow]
    used_tokens: int  # In the rows of all shares
    tokens: int
    ranks: Ranks

    def joined(self, nests: Sequence[Any]) -> Any:
        """From a nest of values on the host for the slots of each row, to one for the tokens of all samples."""

        def in_order(*by_row: Tensor) -> Tensor:
            found: dict[int, Tensor] = {}
            for row, values_T in zip(self.rows, by_row, strict=True):
                found.update(zip(row.places, split(values_T, row.samples), strict=True))
            return torch.cat([by_row[0][:0], *(found[place] for place in sorted(found))])

        own = tree_map(in_order, *nests)
        return tree_map(lambda *each: torch.cat(each).double(), *self.ranks.from_shares(own))

    def by_sample(self, values: Sequence[Tensor]) -> list[Tensor]:
        return split(self.joined(values), self.samples)


def pack(samples: list[Sample], planner: RowPlanner, backend: Backend, ranks: Ranks) -> Part:
    prompts, completions = [sample.prompt_ids for sample in samples], [sample.completion_ids for sample in samples]
    shape, shares = planner.shape_for(prompts, completions), ranks.bounds(len(samples))
    plans = [plan_fewest_rows(prompts[share], completions[share], shape, planner.one_each) for share in shares]
    # FSDP needs every rank to make the same calls, so one with fewer rows adds empty ones.
    count, share = max(map(len, plans)), shares[ranks.share]
    most = min(shape.slots, max(planner.batch_size, -(-len(samples) // len(shares))))
    rows, knows_sampler = [], bool(samples[0].sampler_log_probs)
    for plan in plans[ranks.share] + [RowPlan()] * (count - len(plans[ranks.share])):
        row = build_row(plan, prompts[share], completions[share], shape)
        own = [samples[share][index] for index in plan.completions]
        on_device = backend.upload((row, torch.zeros(shape.slots), torch.zeros(shape.slots)))
        rows.append(DeviceRow(own, plan.completions, samples[0].temperature, most, knows_sampler, *on_device))
    used = sum(plan.tokens for each in plans for plan in each)
    return Part(samples, rows, used, shape.tokens * count * len(shares), ranks)


def split(values: Tensor, samples: list[Sample]) -> list[Tensor]:
    """Without the padding at the end."""
    lengths = [len(sample.counted) for sample in samples]
    return list(values[: sum(lengths)].split(lengths))


def unpack(parts: list[Part], values: list[list[TokenValues]]) -> TokenValues:
    """A padded row for each sample."""
    samples = [sample for part in parts for sample in part.samples]
    joined = [part.joined(each) for part, each in zip(parts, values, strict=True)]
    return tree_map(lambda *each: pad_sequence(split(torch.cat(each), samples), batch_first=True), *joined)
