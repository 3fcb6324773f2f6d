"""Reading a subject's tensors, which may be sharded over devices."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..private.torch import WRAPPER_ATTRIBUTES
from ..private.xla import local_shards


def copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Unsharded, in fp64 on the CPU, and under the names that they had before the suite wrapped the model."""
    return {
        unwrapped_name(name): full_tensor(tensor).to(torch.float64, copy=True)
        for name, tensor in tensors.items()
        if tensor is not None
    }


def unwrapped_name(name: str) -> str:
    """The suite builds the models itself, so it knows that no layer is named like a wrapper's attribute."""
    return ".".join(part for part in name.split(".") if part not in WRAPPER_ATTRIBUTES)


@torch.no_grad()
def full_tensor(tensor: Any) -> Tensor:
    if not (shards := local_shards(tensor)):
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()
    full = torch.empty(tensor.shape, dtype=tensor.dtype)  # `.cpu()` would compile a graph for each tensor.
    for index, padded_shard in shards:
        full[index] = padded_shard[tuple(slice(size) for size in full[index].shape)]
    return full


def bytes_on_one_device(tensors: Iterable[Any]) -> int:
    def local_bytes(tensor: Any) -> int:
        if shards := local_shards(tensor):
            return shards[0][1].nbytes
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        # By its storage, since a shard that is a view would keep the full tensor alive
        return local.untyped_storage().nbytes() if local is not tensor else local.nbytes

    return sum(map(local_bytes, tensors))


def moments_of(optimizer: Any) -> list[Tensor]:
    if hasattr(optimizer, "moments"):
        return [moment for kind in optimizer.moments for moment in kind]
    return [value for state in optimizer.state.values() for name, value in state.items() if name.startswith("exp_avg")]
