"""Turning a run's objects into what a trace holds."""

import hashlib
import math
from collections.abc import Mapping
from enum import Enum
from os import PathLike, fspath
from typing import Any

import torch
from torch import Tensor

from .format import Hashed


def as_data(value: Any) -> Any:
    """A copy that JSON can hold. Of any other object, such as an image, only the kind is kept."""
    match value:
        case Enum():
            return as_data(value.value)
        case str():
            return value.encode(errors="backslashreplace").decode()
        case None | int():
            return value
        case float():
            return float(value) if math.isfinite(value) else str(value)
        case Mapping():
            return {as_data(str(key)): as_data(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(as_data, value))
        case set() | frozenset():
            return sorted(map(as_data, value), key=str)
        case PathLike():
            return as_data(fspath(value))
        case torch.dtype():
            return dtype_name(value)
    return as_data(value.tolist()) if hasattr(value, "tolist") else f"<{type(value).__name__}>"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def hashed(tensor: Tensor) -> Hashed:
    """Of its bytes, in row-major order."""
    raw = tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return Hashed(dtype=dtype_name(tensor.dtype), sha256=hashlib.sha256(raw.data).hexdigest())
