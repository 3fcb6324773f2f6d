"""Likely causes that can be read off a difference between tensors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

# How nearly a factor must explain a difference, and how nearly it must equal a number to be named after it
FACTOR_FIT, NAME_FIT = 0.02, 2e-3
CLEAR_GAP = 1e-3  # In a log-prob, well beyond fp32's rounding
NOT_FINITE = "Look for 0/0 under an empty mask, or for a mask that is applied after exp()."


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
    return constant_factor(factor, options)


def constant_factor(factor: float, options: Mapping[str, Any], within: float = 0) -> str:
    """`within` is how well the factor is known, as a fraction of it, if rounding blurs it."""
    suspects = suspect_factors(options).items()
    names = [name for name, value in suspects if math.isclose(factor, value, rel_tol=within or NAME_FIT)]
    size = f"about {factor:.3g}" if within else f"{factor:.5g}"
    return f"A constant factor of {size}{', which here is ' + ' or '.join(names[:3]) if names else ''}."


def suspect_factors(options: Mapping[str, Any]) -> dict[str, float]:
    accumulation, group = options["gradient_accumulation_steps"], options["num_generations"]
    counts = {
        "gradient_accumulation_steps": accumulation,
        "(steps_per_generation / gradient_accumulation_steps)": options.get("steps_per_generation", accumulation)
        / accumulation,
        "the number of processes": options.get("processes", 1),
        "sqrt(G / (G - 1))": math.sqrt(group / (group - 1)),
        "(G / (G - 1))": group / (group - 1),
        **{name: options[name] for name in ("num_generations", "per_device_train_batch_size", "temperature")},
        **{name: options[name] for name in ("max_completion_length", "num_iterations")},
    }
    counts = {name: count for name, count in counts.items() if count != 1}
    return counts | {f"1 / {name}": 1 / count for name, count in counts.items()} | {"a wrong sign": -1}


def unscored_pattern(found: Sequence[Tensor], exact: Sequence[Tensor]) -> str:
    """Of each completion's log-probs. TRL leaves 0 for a token that is masked by the time that it is scored."""
    wrong = [(given - right).abs() > CLEAR_GAP for given, right in zip(found, exact, strict=True)]
    if not any(each.any() for each in wrong) or any(
        given[each].any() for given, each in zip(found, wrong, strict=True)
    ):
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
