"""What inductor needs on a CPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from ..torch_private import inductor_cpp_compiler, inductor_tiling_wrapped


def check_cpp_compiler() -> None:
    try:
        inductor_cpp_compiler()
    except RuntimeError as error:
        raise ValueError(
            "compiler='inductor' needs a C++ compiler on a CPU, and none works here. "
            "Install g++ or point CXX to one, or set backend='eager'."
        ) from error


def safe_vectors() -> AbstractContextManager[Any]:
    """Keeps a reduction scalar where older inductor would vectorise a loop that is not the one just outside it.

    It then stores a whole vector for the loop's tail: wrong values, and past the end of the buffer.
    """
    return nullcontext() if torch.__version__ >= "2.16" else inductor_tiling_wrapped(safe_tiling)


def safe_tiling(tiling: tuple[Any, ...], sizes: Any) -> tuple[Any, ...]:
    _, levels, *statistics = tiling  # Only newer releases return the last.
    kept, reduced = max(sizes, key=lambda each: len(each[1]))
    is_unsafe = reduced and levels and levels[0] < len(kept) - 1
    return ([], [], *statistics) if is_unsafe else tiling
