"""With `log_completions`, the table of completions in wandb and trackio."""

import json
import sys
from typing import Any

from ..options import NeuronOptions


def log_table(scored: list[dict[str, Any]], step: int, config: NeuronOptions) -> None:
    """`scored` is from `RewardFunctions`. transformers' callbacks have imported each tracker, and begun its run."""
    rows = [
        {"step": step} | {name: as_cell(value) for name, value in each.items() if name != "rewards"} | each["rewards"]
        for each in scored
    ]
    if config.log_unique_prompts:
        rows = list({row["prompt"]: row for row in reversed(rows)}.values())[::-1]
    for name in ("wandb", "trackio"):
        tracker: Any = sys.modules.get(name)
        if rows and name in config.report_to and tracker and getattr(tracker, "run", True) is not None:
            table = tracker.Table(columns=list(rows[0]), data=[list(row.values()) for row in rows])
            tracker.log({"completions": table})


def as_cell(value: Any) -> Any:
    """A column must have one type, and the messages of a chat do not."""
    return value if isinstance(value, str | int | float | None) else json.dumps(value, ensure_ascii=False, default=str)
