"""DAPO's dynamic sampling (arXiv:2503.14476): groups whose rewards are all equal are replaced.

Each try is a whole rollout of the next prompts, so it has the shapes of any other and its place in the data.
"""

from collections.abc import Callable

from .generate import Rollout


def replace_zero_std_groups(rollout: Rollout, generate: Callable[[], Rollout], max_tries: int) -> dict[str, float]:
    """Changes `rollout` in place, and gives the metrics."""
    tries, unfilled = 0, [group for group, is_flat in enumerate(rollout.rewards.zero_std_groups()) if is_flat]
    while unfilled and tries < max_tries:
        spare, tries = generate(), tries + 1
        useful = [group for group, is_flat in enumerate(spare.rewards.zero_std_groups()) if not is_flat]
        for group, source in zip(unfilled, useful, strict=False):
            rollout.replace_group(group, spare, source)
        unfilled = unfilled[len(useful) :]
    return {"dynamic_sampling/tries": tries, "dynamic_sampling/flat_groups_left": len(unfilled)}
