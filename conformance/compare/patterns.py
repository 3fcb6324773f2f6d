"""Likely causes that can be read off a difference itself."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from scenarios.vocabulary import BOS, END_OF_TURN, EOS, PAD

Tokens = tuple[int, ...]
# How nearly a factor must explain a difference, and how nearly it must equal a number to be named after it
FACTOR_FIT, NAME_FIT = 0.02, 2e-3
CLEAR_GAP = 1e-3  # In a log-prob, well beyond fp32's rounding
NOT_FINITE = "Look for 0/0 under an empty mask, or for a mask that is applied after exp()."


def prompt_pattern(found: Tokens, right: Tokens) -> str:
    if found == (BOS, *right):
        return "BOS is added twice."
    if (BOS, *found) == right:
        return "The prompt is tokenised without BOS."
    if found[-len(right) :] == right and set(found[: -len(right)]) <= {PAD, EOS}:
        return "The prompt's padding is not masked."
    if len(found) < len(right) and found in (right[: len(found)], right[-len(found) :]):
        return "The prompt is truncated."
    if found == tuple(token for token in right if token != EOS):
        return "The mask is made by comparing ids with the pad token, which is also a real token here."
    return ""


def completion_pattern(found: Tokens, right: Tokens) -> str:
    if found == right[:-1]:
        return "The mask ends one token early, so the last token is dropped."
    if found == right[1:]:
        return "The mask starts one token late."
    if found[: len(right)] == right:
        if right[-1] == END_OF_TURN:
            return "A stop token other than the tokenizer's EOS is not known as one."
        return "The mask ends one token late." if len(found) == len(right) + 1 else "Tokens after the stop are kept."
    if found == tuple(token for token in right if token != PAD):
        return "The mask is made by comparing ids with the pad token, which the model sampled here."
    return ""


def tensor_pattern(found: Tensor, exact: Tensor, options: Mapping[str, Any]) -> str:
    if not found.isfinite().all():
        return NOT_FINITE
    if not exact.any():
        return ""
    if not found.any():
        return "Every value is zero."
    factor = (found @ exact / (exact @ exact)).item()
    if (found - factor * exact).norm() > FACTOR_FIT * min((found - exact).norm(), found.norm()):
        return ""
    names = [name for name, value in suspect_factors(options).items() if math.isclose(factor, value, rel_tol=NAME_FIT)]
    return f"A constant factor of {factor:.5g}{', which here is ' + ' or '.join(names[:3]) if names else ''}."


def suspect_factors(options: Mapping[str, Any]) -> dict[str, float]:
    accumulation, group = options["gradient_accumulation_steps"], options["num_generations"]
    counts = {
        "gradient_accumulation_steps": accumulation,
        "(steps_per_generation / gradient_accumulation_steps)": options.get("steps_per_generation", accumulation)
        / accumulation,
        "sqrt(G / (G - 1))": math.sqrt(group / (group - 1)),
        "(G / (G - 1))": group / (group - 1),
        **{name: options[name] for name in ("num_generations", "per_device_train_batch_size", "temperature")},
        **{name: options[name] for name in ("max_completion_length", "num_iterations")},
    }
    counts = {name: count for name, count in counts.items() if count != 1}
    return counts | {f"1 / {name}": 1 / count for name, count in counts.items()} | {"a wrong sign": -1}


def unscored_pattern(found: Sequence[Tensor], exact: Sequence[Tensor]) -> str:
    """Of each completion's log-probs. TRL leaves 0 for a token that is masked by the time that it is scored."""
    wrong = [(own - right).abs() > CLEAR_GAP for own, right in zip(found, exact, strict=True)]
    if not any(each.any() for each in wrong) or any(own[each].any() for own, each in zip(found, wrong, strict=True)):
        return ""
    which = "Some tokens have" if any(each[:-1].any() for each in wrong) else "A completion's last token has"
    return f"{which} a log-prob of 0, and the others are right. Look for a mask that is narrowed inside the loss."


def padding_pattern(prompt_lengths: Sequence[int], errors: Sequence[float]) -> str:
    """`errors` holds the largest error in each completion's log-probs."""
    pairs = list(zip(prompt_lengths, errors, strict=True))
    unpadded = max(error for length, error in pairs if length == max(prompt_lengths))
    if max(errors) > 100 * unpadded + CLEAR_GAP:
        return "Only rows with a shorter prompt differ, so left padding is attended to or shifts the positions."
    return ""
