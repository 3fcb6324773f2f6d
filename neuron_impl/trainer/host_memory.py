"""Keeping freed memory for the next tensor, as an accelerator's allocator does.

glibc returns it to the system at once. On a CPU each activation then faults its pages in again.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
LARGEST_IN_HEAP = 32 << 20  # The most that glibc allows, and what its own rule rises to
MOST_KEPT = (1 << 31) - 1


@contextmanager
def freed_memory_kept() -> Iterator[None]:
    is_tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if is_tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_THRESHOLD, LARGEST_IN_HEAP)
    libc.mallopt(M_TRIM_THRESHOLD, MOST_KEPT)
    try:
        yield
    finally:
        libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_IN_HEAP)
