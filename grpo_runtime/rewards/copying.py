"""Copying the data that a reward function gets or keeps, so that its edits reach nothing else."""

from collections import deque
from copy import copy, deepcopy
from typing import Any

import numpy as np
import torch


def copy_data(value: Any) -> Any:
    """Containers and arrays are copied at every depth. Any other object is shared: it may be a client or a sandbox."""
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, np.ndarray | set | bytearray):
        return deepcopy(value) if isinstance(value, np.ndarray) else copy(value)
    if isinstance(value, dict | list | deque):
        duplicate: Any = copy(value)  # Of the same class, with a defaultdict's factory or a deque's limit
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (new := copy_data(item)) is not item:
                duplicate[key] = new
        return duplicate
    if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
        return getattr(value, "_make", tuple)(map(copy_data, value))
    return value
