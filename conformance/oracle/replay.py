"""Having the oracle follow a subject's shuffles. It takes their order, and never a row twice or not at all."""

from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import torch

from ..api.job import TrainedSample
from ..fixtures.observation import Observation
from . import load


def replayed_rows(trainer: Any, observed: list[TrainedSample]) -> list[list[int]]:
    """Each pass takes every row of the rollout once, in the subject's order as far as that can be made out."""
    rollout, args = trainer.loop.rollout, trainer.args
    counted = [list(compress(*pair)) for pair in zip(rollout.completion_ids, rollout.mask_BT.tolist(), strict=True)]

    def distance(sample: TrainedSample, row: int) -> tuple[Any, ...]:
        other_prompt = list(sample.prompt_ids) != rollout.prompt_ids[row]
        tokens: Sequence[int] = list(map(int, sample.completion_ids))
        advantage_gap = 0 if sample.advantage is None else abs(sample.advantage - rollout.advantages_B[row].item())
        return other_prompt, tokens != counted[row], len(set(tokens) ^ set(counted[row])), advantage_gap

    order = []
    for _ in range(args.num_iterations):
        left = list(range(len(counted)))
        while left and observed:
            sample = observed.pop(0)
            order.append(min(left, key=lambda row: distance(sample, row)))
            left.remove(order[-1])
        order += left
    return torch.tensor(order).view(-1, args.micro_batch_size).tolist()


def prompt_ids_of(trainer: Any, row: dict[str, Any]) -> tuple[int, ...]:
    args, prompts = trainer.args, load.module("prompts")
    ids = prompts.encode_prompt(trainer.processing_class, row["prompt"], args.chat_template_kwargs)
    return tuple(prompts.truncated(ids, args.max_prompt_length or len(ids), args.protected_tokens or (), 0))


def replayed_batches(
    trainer: Any, rows: Sequence[dict[str, Any]], found: Observation
) -> Iterator[list[dict[str, Any]]]:
    """Each epoch takes every row of the dataset once. That their order is a shuffle is judged apart."""
    args = trainer.args
    prompts = {row["key"]: prompt_ids_of(trainer, row) for row in rows}
    rewarded = [prompt for step in found.rewarded for prompt, _ in step]
    size, left = args.prompts_per_rollout, list[dict[str, Any]]()
    while True:
        seen, rewarded = rewarded[: args.completions_per_rollout], rewarded[args.completions_per_rollout :]
        left = left if len(left) >= size else list(rows)
        left.sort(key=lambda row: [*seen, prompts[row["key"]]].index(prompts[row["key"]]))
        batch, left = left[:size], left[size:]
        yield batch
