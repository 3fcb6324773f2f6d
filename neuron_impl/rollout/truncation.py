"""Cutting a batch of prompts to a length with static shapes, no sort and no `isin`."""

from collections.abc import Collection
from itertools import pairwise

import torch
from torch import Tensor


class TooManyProtected(ValueError):
    def __init__(self, row: int, needed: int, target_length: int) -> None:
        super().__init__(row, needed, target_length)
        self.row, self.needed, self.target_length = row, needed, target_length

    def __str__(self) -> str:
        return (
            f"Row {self.row} has {self.needed} protected tokens, and cannot be cut to {self.target_length}. "
            f"A length of {self.needed} would do."
        )


def truncate_with_protected_tokens(
    ids: Tensor, mask: Tensor, target_length: int, protected_tokens: Collection[int]
) -> tuple[Tensor, Tensor]:
    """Keep each row's protected tokens and the rightmost of its others, in order.

    Gives ids and a mask at most `target_length` wide, padded on the left with the id of the row's first padding.
    """
    if target_length < 1:
        raise ValueError(f"target_length must be at least 1, not {target_length}.")
    if ids.ndim != 2 or ids.shape != mask.shape:
        raise ValueError(f"ids and mask must be matrices of one shape, not {list(ids.shape)} and {list(mask.shape)}.")
    if not ids.numel():
        return ids[:, -target_length:], mask[:, -target_length:]
    new_ids, new_mask, needed_B = cut(ids, mask, min(target_length, ids.shape[1]), sorted(set(protected_tokens)))
    if ids.device.type == "xla":
        from ..backends import xla_private

        # All three in one graph. Reading one would leave the others to a second graph.
        xla_private.execute([new_ids, new_mask, needed_B], wait=False)
    needed, row = needed_B.cpu().max(0)
    if needed > target_length:
        raise TooManyProtected(int(row), int(needed), target_length)
    return new_ids, new_mask


def cut(ids_BL: Tensor, mask_BL: Tensor, width: int, protected_tokens: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Also gives the protected tokens in each row."""
    targets_BL, kept_B1, first_padding_B1, protected_B = target_columns(ids_BL, mask_BL, width, protected_tokens)
    padded_BW = ids_BL.gather(1, first_padding_B1.long()).expand(-1, width + 1)
    new_ids_BW = padded_BW.scatter(1, targets_BL, ids_BL)[:, 1:]
    new_mask_BW = torch.arange(width, device=ids_BL.device, dtype=torch.int32) >= width - kept_B1
    return new_ids_BW.contiguous(), new_mask_BW.to(mask_BL.dtype), protected_B


def target_columns(ids_BL: Tensor, mask_BL: Tensor, width: int, protected_tokens: list[int]) -> tuple[Tensor, ...]:
    """Each token's column in the result, counted from 1, or 0 if it is dropped.

    On a CPU new memory costs more than the sums do, and comparisons are slow. So this is sums in one block.
    """
    length = ids_BL.shape[1]
    block = ids_BL.new_empty(3, *ids_BL.shape, dtype=torch.int32)
    real_BL, ordinary_BL, work_BL = (block[n].copy_(each) for n, each in enumerate((mask_BL, mask_BL, ids_BL)))
    for earlier, token in pairwise([0, *protected_tokens]):
        ordinary_BL.clamp_(max=work_BL.bitwise_xor_(earlier ^ token))  # id xor token is 0 only at that token.
    real_B1, ordinary_B1 = (each.sum(1, keepdim=True, dtype=torch.int32) for each in (real_BL, ordinary_BL))
    kept_B1 = real_B1.clamp(max=width)
    columns_L = torch.arange(length, device=ids_BL.device, dtype=torch.int32)
    first_padding_B1 = work_BL.copy_(real_BL).mul_(length).add_(columns_L).amin(1, keepdim=True).clamp(max=length - 1)

    ranks_BL = work_BL.copy_(ordinary_BL).cumsum_(1)
    dropped_BL = ranks_BL.neg_().add_(real_B1 - kept_B1 + 1).clamp_(0, 1).mul_(ordinary_BL)
    kept_BL = real_BL.sub_(dropped_BL)
    targets_BL = work_BL.copy_(kept_BL).cumsum_(1).add_(width - kept_B1).clamp_(max=width).mul_(kept_BL)
    return targets_BL.long(), kept_B1, first_padding_B1, (real_B1 - ordinary_B1)[:, 0]
