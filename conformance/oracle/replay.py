"""Having the oracle follow a subject's shuffles. It takes their order, and never a row twice or not at all."""

from collections.abc import Iterator, Sequence
from typing import Any

from ..fixtures.observation import Observation


def replayed_batches(
    trainer: Any, rows: Sequence[dict[str, Any]], found: Observation
) -> Iterator[list[dict[str, Any]]]:
    """Each epoch takes every row of the dataset once. That their order is a shuffle is judged apart."""
    args = trainer.args
    keys = {row["key"] for row in rows}
    rewarded = [each.key for each in found.reward_inputs if each.key in keys]
    size, left = args.prompts_per_rollout, list[dict[str, Any]]()
    while True:
        seen, rewarded = rewarded[: args.completions_per_rollout], rewarded[args.completions_per_rollout :]
        left = left if len(left) >= size else list(rows)
        left.sort(key=lambda row: [*seen, row["key"]].index(row["key"]))
        batch, left = left[:size], left[size:]
        yield batch
