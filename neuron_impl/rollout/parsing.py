"""Checking what a sampler or a `rollout_func` returns, and making trajectories of it."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from grpo_runtime.vllm.protocol import log_probs_of

from ..sampling.stops import end_of
from ..types import Example, Trajectory
from .prompts import PromptEncoder

REQUIRED_KEYS = ("prompt_ids", "completion_ids")
KNOWN_KEYS = (*REQUIRED_KEYS, "logprobs", "env_mask")


def from_sampler(
    result: Sequence[list[int]],
    prompts: list[list[int]],
    stop_ids: Collection[int],
    max_lengths: list[int],
    encoder: PromptEncoder,
) -> list[Trajectory]:
    """Each completion ends with its first stop token, or with the token that completes a stop string."""
    trajectories, sampled = [], token_lists(result, len(prompts), "The sampler's result")
    for prompt, tokens, length in zip(prompts, sampled, max_lengths, strict=True):
        kept = tokens[: end_of(tokens[:length], stop_ids, encoder.stop_strings) or length]
        encoder.check_vocabulary(kept, "A completion from the sampler")
        trajectories.append(Trajectory(prompt, kept, [True] * len(kept)))
    if any(hasattr(tokens, "log_probs") for tokens in result):
        for trajectory, tokens in zip(trajectories, result, strict=True):
            if len(log_probs := getattr(tokens, "log_probs", ())) != len(tokens):
                raise ValueError("A sampler that gives log-probs must give one for each token of each completion.")
            trajectory.sampler_log_probs = list(map(float, log_probs[: len(trajectory.counted)]))
    return trajectories


def from_rollout_func(result: Any, count: int, encoder: PromptEncoder, takes_log_probs: bool) -> list[Trajectory]:
    """Its tokens are taken as they are. As in TRL, its log-probs are used only with vLLM."""
    if missing := [key for key in REQUIRED_KEYS if not isinstance(result, Mapping) or key not in result]:
        raise ValueError(f"rollout_func must return a dict that has {', '.join(missing)}.")
    prompts, completions = (token_lists(result[key], count, f"rollout_func's {key}") for key in REQUIRED_KEYS)
    masks = result.get("env_mask")
    masks = [[1] * len(tokens) for tokens in completions] if masks is None else masks
    if list(map(len, masks)) != list(map(len, completions)):
        raise ValueError("rollout_func's env_mask must have one entry for each completion token.")
    trajectories = []
    for prompt, tokens, mask in zip(prompts, completions, masks, strict=True):
        encoder.check_fits(prompt, len(tokens), "A prompt from rollout_func")
        encoder.check_vocabulary(tokens, "A completion from rollout_func")
        trajectories.append(Trajectory(prompt, tokens, list(map(bool, mask))))
    if takes_log_probs:
        for trajectory, log_probs in zip(trajectories, log_probs_of(result, masks), strict=True):
            trajectory.sampler_log_probs = log_probs or None
    return trajectories


def with_extra_columns(examples: list[Example], result: Mapping[str, Any]) -> list[Example]:
    """The other fields of a `rollout_func`'s result reach the reward functions as columns."""
    for name, values in result.items():
        if name not in KNOWN_KEYS:
            values = values if isinstance(values, list) else [values] * len(examples)
            if len(values) != len(examples):
                raise ValueError(f"rollout_func's {name} has {len(values)} entries for {len(examples)} completions.")
            examples = [example | {name: value} for example, value in zip(examples, values, strict=True)]
    return examples


def token_lists(found: Any, count: int, what: str) -> list[list[int]]:
    expected = f"{what} must be {count} non-empty lists of token ids, one for each prompt given"
    try:
        lists = [[int(token) for token in tokens] for tokens in found]
    except (TypeError, ValueError) as error:
        raise ValueError(f"{expected}, but is {found!r:.80}.") from error
    if len(lists) != count or not all(lists):
        raise ValueError(f"{expected}, but has {len(lists)}, of which {lists.count([])} are empty.")
    return lists
