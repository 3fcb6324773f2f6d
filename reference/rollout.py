"""What sampling produces, and what is trained on."""

from dataclasses import dataclass, field, fields, replace
from typing import Any

from torch import Tensor

from .logprobs import Tokens
from .prompts import Row


@dataclass
class Trajectory:
    """One completion of one prompt."""

    row: Row
    prompt_ids: list[int]
    completion_ids: list[int]
    mask: list[int]  # 0 for a token that came from a tool: the model reads it, and is not trained on it.
    sampler_log_probs: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)  # From each reward function, with NaN for None


def from_rollout_func(result: dict[str, Any], rows: list[Row]) -> list[Trajectory]:
    """As in TRL, the fields that it adds go to the rewards, and one that is not a list holds for every row."""
    masks = result.get("env_mask") or [[1] * len(tokens) for tokens in result["completion_ids"]]
    for name in result.keys() - {"prompt_ids", "completion_ids", "logprobs", "env_mask"}:
        values = result[name] if isinstance(result[name], list) else [result[name]] * len(rows)
        rows = [row | {name: value} for row, value in zip(rows, values, strict=True)]
    return [Trajectory(*each) for each in zip(rows, result["prompt_ids"], result["completion_ids"], masks, strict=True)]


@dataclass
class Batch:
    """A rollout or a micro-batch of it, with everything that stays fixed while it is trained on."""

    prompt_ids: Tokens
    completion_ids: Tokens
    advantages_B: Tensor
    mask_BT: Tensor
    old_log_probs_BT: Tensor
    ref_log_probs_BT: Tensor
    sampler_log_probs_BT: Tensor | None = None
    token_advantages_BT: Tensor | None = None
    kept_fraction: float = 1.0

    def take(self, rows: list[int]) -> "Batch":
        width = max(len(self.completion_ids[row]) for row in rows)
        prompt_ids, completion_ids = ([ids[row] for row in rows] for ids in (self.prompt_ids, self.completion_ids))
        by_token = {each.name: getattr(self, each.name) for each in fields(self) if each.name.endswith("_BT")}
        cut = {name: values[rows, :width] for name, values in by_token.items() if values is not None}
        cut |= {"prompt_ids": prompt_ids, "completion_ids": completion_ids, "advantages_B": self.advantages_B[rows]}
        return replace(self, **cut)
