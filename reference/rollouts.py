"""The tokens of a rollout, whether from a sampler or from a user's `rollout_func`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .advantages import std, total_reward
from .sampling import cut_at_stop

Lists = list[list[int]]


class Draw(NamedTuple):
    """Completions as they were sampled and rewarded, a group after another."""

    prompt_ids: Lists
    completion_ids: Lists
    masks: Lists
    sampler_log_probs: list[Any]
    finished: list[bool]
    rewards_BF: Tensor

    def groups(self, weights_F: Tensor, size: int, flat: bool) -> list[slice]:
        """The rows of each group whose rewards are all equal, or of each of the others."""
        is_flat_P = std(total_reward(self.rewards_BF, weights_F).view(-1, size)).flatten() < 1e-8
        return [slice(n * size, (n + 1) * size) for n, is_flat in enumerate(is_flat_P) if is_flat == flat]

    def replace(self, rows: slice, other: "Draw", other_rows: slice) -> None:
        for own, theirs in zip(self, other, strict=True):
            own[rows] = theirs[other_rows]  # type: ignore[index]


@dataclass
class Batch:
    """Completions, with everything that stays fixed while they are trained on."""

    prompt_ids: Lists
    completion_ids: Lists
    advantages_B: Tensor
    mask_BT: Tensor
    old_log_probs_BT: Tensor
    ref_log_probs_BT: Tensor
    sampler_log_probs_BT: Tensor | None = None

    def take(self, rows: list[int]) -> "Batch":
        width = max(len(self.completion_ids[row]) for row in rows)
        return Batch(
            [self.prompt_ids[row] for row in rows],
            [self.completion_ids[row] for row in rows],
            self.advantages_B[rows],
            self.mask_BT[rows, :width],
            self.old_log_probs_BT[rows, :width],
            self.ref_log_probs_BT[rows, :width],
            None if self.sampler_log_probs_BT is None else self.sampler_log_probs_BT[rows, :width],
        )


def from_sampler(raw: Lists, count: int, length: int, stop_ids: Collection[int]) -> Lists:
    if len(raw) != count or not all(raw):
        raise ValueError(f"The sampler must return {count} non-empty token lists, one for each prompt given.")
    return [cut_at_stop(tokens[:length], stop_ids) for tokens in raw]


def log_probs_from_sampler(raw: Lists, completion_ids: Lists) -> list[list[float]]:
    """Empty lists, unless the sampler gives its tokens as a `Completion`."""
    found = [list(getattr(each, "log_probs", [])) for each in raw]
    if any(found) and list(map(len, found)) != list(map(len, raw)):
        raise ValueError("A sampler that gives log-probs must give one for each token of each completion.")
    return [log_probs[: len(tokens)] for log_probs, tokens in zip(found, completion_ids, strict=True)]


def from_rollout_func(result: Any, rows: list[dict[str, Any]]) -> tuple[list[dict[str, Any]], Lists, Lists, Lists]:
    """Gives the rows with the result's other fields as columns, the prompts, the completions, and their masks."""
    if not isinstance(result, Mapping) or not {"prompt_ids", "completion_ids"} <= set(result):
        raise ValueError("rollout_func must return a dict that has prompt_ids and completion_ids.")
    fields = {name: values if isinstance(values, list) else [values] * len(rows) for name, values in result.items()}
    for name, values in fields.items():
        if len(values) != len(rows):
            raise ValueError(f"rollout_func's {name} has {len(values)} entries for {len(rows)} completions.")
    prompt_ids, completion_ids = fields.pop("prompt_ids"), fields.pop("completion_ids")
    if not all(isinstance(tokens, list) and tokens for tokens in prompt_ids + completion_ids):
        raise ValueError("rollout_func's prompt_ids and completion_ids must be lists of non-empty lists of token ids.")
    # env_mask is 0 for tokens that came from a tool: the model reads them, and is not trained on them.
    masks = result.get("env_mask") or [[1] * len(tokens) for tokens in completion_ids]
    if list(map(len, masks)) != list(map(len, completion_ids)):
        raise ValueError("rollout_func's env_mask must have one entry for each completion token.")
    columns = [name for name in fields if name not in ("logprobs", "env_mask")]
    rows = [row | {name: fields[name][index] for name in columns} for index, row in enumerate(rows)]
    return rows, prompt_ids, completion_ids, masks
