"""The state of a reward object that has `state_dict` and `load_state_dict`, and its form in a checkpoint."""

import inspect
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from functools import partial
from typing import Any

import numpy as np
import torch

SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset, bytes)}
MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}
FACTORIES = {kind.__name__: kind for kind in (int, float, list, set, dict)}  # Of a defaultdict


def state_owner(func: Any) -> Any:
    """The callable itself, or the object behind a method or a partial. None if neither has a state."""
    if isinstance(func, torch.nn.Module):  # Its state_dict is a judge's frozen weights.
        return None
    if hasattr(func, "state_dict") and hasattr(func, "load_state_dict"):
        return func
    inner = func.func if isinstance(func, partial) else func.__self__ if inspect.ismethod(func) else None
    return None if inner is None else state_owner(inner)


def pickling_error(state: Any) -> str | None:
    """Why it cannot pass between processes, if it cannot."""
    try:
        pickle.loads(pickle.dumps(state))
    except Exception as error:  # An object's own __reduce__ may raise anything.
        return f"{type(error).__name__}: {error}"
    return None


def pack(value: Any) -> Any:
    """As lists and tensors. Each list starts with the name of its type, so that a tuple or a set comes back as one."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str) or isinstance(value, torch.Tensor):
        return value.detach().cpu() if isinstance(value, torch.Tensor) else value
    if kind in SEQUENCES.values():
        return [kind.__name__, list(map(pack, value))]
    if kind in MAPPINGS.values():
        return [kind.__name__, list(map(pack, value.items()))]
    if kind is defaultdict and value.default_factory in FACTORIES.values():
        return ["defaultdict", list(map(pack, value.items())), value.default_factory.__name__]
    if kind is deque:
        return ["deque", list(map(pack, value)), value.maxlen]
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return ["numpy", value.ravel().tolist(), value.dtype.str, shape]
    if isinstance(value, str):  # Of a subclass
        return str(value)
    raise TypeError(f"it holds a {kind.__name__}")


def unpack(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, packed, *details = value
    items = list(map(unpack, packed))
    if kind == "numpy":
        dtype, shape = details
        return np.array(items, dtype)[0] if shape is None else np.array(items, dtype).reshape(shape)
    if kind == "defaultdict":
        return defaultdict(FACTORIES[details[0]], items)
    if kind == "deque":
        return deque(items, details[0])
    return MAPPINGS[kind](dict(items)) if kind in MAPPINGS else SEQUENCES[kind](items)
