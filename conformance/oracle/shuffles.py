"""Following the order of a subject's micro-batches, and never taking a row twice or not at all."""

from __future__ import annotations

from itertools import compress
from typing import TYPE_CHECKING, Any

import torch

from ..api.job import Step, TrainedSample

if TYPE_CHECKING:
    from reference.config import BaseConfig
    from reference.rollout import Batch

Places = list[TrainedSample | None]  # None stands for a row that the subject did not report.


def places_in(step: Step, config: BaseConfig, selects: bool) -> Places:
    """A subject that selects may leave the dropped rows out. Its micro-batches are then taken to be of even size."""
    samples, size, count = step.samples or [], config.micro_batch_size, config.gradient_accumulation_steps
    if not selects or len(samples) >= size * count:
        return list(samples)
    parts = torch.arange(len(samples)).tensor_split(count)
    return [samples[part[place]] if place < len(part) else None for part in parts for place in range(size)]


def replayed_rows(rollout: Batch, config: BaseConfig, observed: Places) -> list[list[int]]:
    """Each pass takes every row of the rollout once, in the subject's order as far as that can be made out."""
    counted = [list(compress(*pair)) for pair in zip(rollout.completion_ids, rollout.mask_BT.tolist(), strict=True)]

    def advantage_gap(sample: TrainedSample, row: int) -> float:
        given = torch.as_tensor(0 if sample.advantage is None else sample.advantage, dtype=torch.float64).flatten()
        if sample.advantage is None or not len(given):
            return 0
        by_token_BT = rollout.token_advantages_BT
        own = rollout.advantages_B[row] if by_token_BT is None else by_token_BT[row][rollout.mask_BT[row]]
        return abs(given.mean().item() - own.mean().nan_to_num().item())

    def distance(sample: TrainedSample, row: int) -> tuple[Any, ...]:
        other_prompt = list(sample.prompt_ids) != rollout.prompt_ids[row]
        tokens = list(map(int, sample.completion_ids))
        return other_prompt, tokens != counted[row], len(set(tokens) ^ set(counted[row])), advantage_gap(sample, row)

    order = []
    for _ in range(config.num_iterations):
        left, matched = list(range(len(counted))), {}
        for place in range(min(len(counted), len(observed))):
            if sample := observed.pop(0):
                matched[place] = min(left, key=lambda row: distance(sample, row))
                left.remove(matched[place])
        order += [matched[place] if place in matched else left.pop(0) for place in range(len(counted))]
    return torch.tensor(order).view(-1, config.micro_batch_size).tolist()
