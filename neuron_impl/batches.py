"""Samples packed into rows on the device, and the way back from a row's slots to its samples."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .backends import Backend
from .objective import Credit, TokenValues
from .ops import pad_to
from .packing import Row, build_row
from .planner import RowPlanner
from .rollout import Sample


@dataclass
class DeviceRow:
    samples: list[Sample]
    used_tokens: int
    row: Row
    credit: Credit
    old_log_probs_T: Tensor
    ref_log_probs_T: Tensor
    has_old: bool = False


def pack(samples: list[Sample], planner: RowPlanner, backend: Backend, weight_scale: float) -> list[DeviceRow]:
    prompts, completions = [sample.prompt_ids for sample in samples], [sample.completion_ids for sample in samples]
    shape, plans = planner.plan(prompts, completions)
    rows = []
    for plan in plans:
        own = [samples[index] for index in plan.completions]
        advantages = [sample.advantage for sample in own for _ in sample.counted]
        weights = [sample.token_weight * weight_scale * counted for sample in own for counted in sample.counted]
        credit = Credit(*(pad_to(torch.tensor(values), shape.slots) for values in (advantages, weights)))
        on_host = (
            build_row(plan, prompts, completions, shape),
            credit,
            torch.zeros(shape.slots),
            torch.zeros(shape.slots),
        )
        rows.append(DeviceRow(own, plan.tokens, *backend.upload(on_host)))
    return rows


def unpack(rows: list[DeviceRow], values: list[Tensor]) -> tuple[TokenValues, Tensor]:
    """From the stacked `TokenValues` of each row, those of each sample, and the mask of the tokens that count."""
    pieces, masks = [], []
    for row, values_xT in zip(rows, values, strict=True):
        lengths = [len(sample.counted) for sample in row.samples]
        pieces += values_xT.T[: sum(lengths)].double().split(lengths)
        masks += [torch.tensor(sample.counted) for sample in row.samples]
    return TokenValues(*pad_sequence(pieces, batch_first=True).unbind(-1)), pad_sequence(masks, batch_first=True)
