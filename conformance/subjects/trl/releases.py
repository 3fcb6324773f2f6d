"""Which release of TRL brought each feature. An older one may take an unknown value for another, with no error."""

import trl

from ...api.versions import release_of

FIRST_WITH_GRPO = (0, 14)
LOSS_TYPES_SINCE = {
    **dict.fromkeys(("grpo", "bnpo", "dr_grpo"), FIRST_WITH_GRPO),
    "dapo": (0, 22),
    "cispo": (0, 26),
    "sapo": (0, 26),
    "luspo": (0, 28),
    "vespo": (1,),
}
FEATURES_SINCE = {"batch_scaling": (0, 22), "env_mask": (0, 28), "correction": (1, 17, 1)}
# The first that these were tried on
FEATURES_SINCE |= dict.fromkeys(("parsing", "router_loss", "reward_kinds", "tools", "environments"), (1, 20))


def has_feature(name: str) -> bool:
    return is_at_least(FEATURES_SINCE.get(name, FIRST_WITH_GRPO))


def lacks_loss_type(name: str) -> bool:
    """One that no release has is tried, since a fork may have added it."""
    return name in LOSS_TYPES_SINCE and not is_at_least(LOSS_TYPES_SINCE[name])


def is_at_least(release: tuple[int, ...]) -> bool:
    """A version from before GRPO is a fork's numbering, which says nothing, so every feature is tried."""
    installed = release_of(trl.__version__)
    return installed >= release or installed < FIRST_WITH_GRPO
