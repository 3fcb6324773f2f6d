"""Protected-token truncation for a padded batch."""

from collections.abc import Collection

import torch
from torch import Tensor

from ..prompts import truncated


def truncate_with_protected_tokens(
    ids: Tensor, mask: Tensor, target_length: int, protected_tokens: Collection[int]
) -> tuple[Tensor, Tensor]:
    """Every protected token and the rightmost of the others: ids and a mask, padded on the left."""
    if target_length < 1:
        raise ValueError(f"target_length must be at least 1, not {target_length}.")
    width = min(target_length, ids.shape[1])
    new_ids, new_mask = ids.new_zeros(len(ids), width), mask.new_zeros(len(ids), width)
    for row, (ids_L, real_L) in enumerate(zip(ids, mask.bool(), strict=True)):
        kept = truncated(ids_L[real_L].tolist(), target_length, protected_tokens, row)
        padding = ids_L[~real_L].tolist()[:1] * (width - len(kept))
        new_ids[row] = torch.tensor(padding + kept)
        new_mask[row, len(padding) :] = 1
    return new_ids, new_mask
