"""What inductor needs on a CPU."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
from torch._inductor.codegen.cpp import TilingSelect
from torch._inductor.cpp_builder import get_cpp_compiler


def check_cpp_compiler() -> None:
    try:
        get_cpp_compiler()
    except RuntimeError as error:
        raise ValueError(
            "compiler='inductor' needs a C++ compiler on a CPU, and none works here. "
            "Install g++ or point CXX to one, or set backend='eager'."
        ) from error


def safe_vectors() -> AbstractContextManager[Any]:
    """Keeps a reduction scalar where older inductor would vectorise a loop that is not the one just outside it.

    It then stores a whole vector for the loop's tail: wrong values, and past the end of the buffer.
    """
    if torch.__version__ >= "2.16":
        return nullcontext()
    select = TilingSelect.select_tiling

    def select_safely(self: Any, functions: Any, sizes: Any) -> tuple[Any, ...]:
        statistics: list[Any]
        factors, levels, *statistics = select(self, functions, sizes)  # Only newer releases return the last.
        kept, reduced = max(sizes, key=lambda each: len(each[1]))
        is_unsafe = reduced and levels and levels[0] < len(kept) - 1
        return ([], [], *statistics) if is_unsafe else (factors, levels, *statistics)

    return patch.object(TilingSelect, "select_tiling", select_safely)
