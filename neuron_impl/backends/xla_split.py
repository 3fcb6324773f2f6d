"""With functionalization off, as on Neuron, torch-xla's `split` by a list of sizes gives wrong data past axis 0.

Importing this registers a kernel that slices instead. As a kernel it also serves a layer that is recomputed in the
backward pass, and it is never reached with functionalization on.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor


def split_by_slicing(tensor: Tensor, sizes: Sequence[int], dim: int = 0) -> list[Tensor]:
    if sum(sizes) != tensor.shape[dim]:
        raise RuntimeError(f"The sizes of a split, {list(sizes)}, do not add up to {tensor.shape[dim]}.")
    return [tensor.narrow(dim, end - size, size) for size, end in zip(sizes, accumulate(sizes), strict=True)]


for operator in ("split_with_sizes", "unsafe_split_with_sizes"):
    torch.library.impl(f"aten::{operator}", "XLA", split_by_slicing)
