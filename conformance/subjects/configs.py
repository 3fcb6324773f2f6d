"""Finding the config class that goes with a subclass of a trainer."""

import sys
from typing import Any


def config_class_of(trainer_class: Any, base: Any) -> Any:
    """Its `config_class`, or else the most derived subclass of `base` that its module defines or imports."""
    if hasattr(trainer_class, "config_class"):
        return trainer_class.config_class
    names = vars(sys.modules[trainer_class.__module__]).values()
    found = {base, *(value for value in names if isinstance(value, type) and base in value.__mro__)}
    leaves = [cls for cls in found if not any(other is not cls and cls in other.__mro__ for other in found)]
    if len(leaves) > 1:
        choices = ", ".join(sorted(cls.__name__ for cls in leaves))
        raise ValueError(f"Set {trainer_class.__name__}.config_class to the one that it takes, of {choices}.")
    return leaves[0]
