"""Having the oracle follow a subject's shuffles. It takes their order, and never a row twice or not at all."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..fixtures.observation import Observation
from . import load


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
