"""Refusing a result of a user's sampler or `rollout_func` that cannot be trained on."""

from collections.abc import Mapping
from typing import Any

from ..logprobs import Tokens


def check_completions(completions: Tokens, count: int) -> None:
    if len(completions) != count or not all(completions):
        raise ValueError(f"The sampler must return {count} non-empty token lists, one for each prompt given.")
    lengths = [len(getattr(tokens, "log_probs", [])) for tokens in completions]
    if any(lengths) and lengths != list(map(len, completions)):
        raise ValueError("A sampler that gives log-probs must give one for each token of each completion.")


def check_episodes(result: Any, count: int) -> None:
    if not isinstance(result, Mapping) or not {"prompt_ids", "completion_ids"} <= set(result):
        raise ValueError("rollout_func must return a dict that has prompt_ids and completion_ids.")
    fields = {name: values if isinstance(values, list) else [values] * count for name, values in result.items()}
    for name, values in fields.items():
        if len(values) != count:
            raise ValueError(f"rollout_func's {name} has {len(values)} entries for {count} completions.")
    if not all(isinstance(tokens, list) and tokens for tokens in fields["prompt_ids"] + fields["completion_ids"]):
        raise ValueError("rollout_func's prompt_ids and completion_ids must be lists of non-empty lists of token ids.")
    masks = result.get("env_mask")
    if masks and list(map(len, masks)) != list(map(len, fields["completion_ids"])):
        raise ValueError("rollout_func's env_mask must have one entry for each completion token.")
