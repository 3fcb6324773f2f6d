"""Reading a subject's tensors, which may be split over devices."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

# The suite wraps models in these itself, so it knows that no layer has such a name.
OWN_WRAPPERS = ("_checkpoint_wrapped_module", "_orig_mod")


def copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whole, in fp64 on the CPU, and under the names that they had before the suite wrapped the model."""
    return {
        ".".join(step for step in name.split(".") if step not in OWN_WRAPPERS): whole(tensor).double().clone()
        for name, tensor in tensors.items()
        if tensor is not None
    }


@torch.no_grad()
def whole(tensor: Any) -> Tensor:
    if not (shards := xla_shards(tensor)):
        return (tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor).detach().cpu()
    joined = torch.empty(tensor.shape, dtype=tensor.dtype)  # `.cpu()` would compile a graph for each tensor.
    for place, shard in shards:
        joined[place] = shard[tuple(slice(size) for size in joined[place].shape)]
    return joined


def xla_shards(tensor: Tensor) -> list[tuple[Any, Tensor]]:
    if tensor.device.type != "xla":
        return []
    from torch_xla import _XLAC

    if _XLAC._get_xla_sharding_spec(tensor) in ("", "{replicated}"):
        return []
    _XLAC._xla_wait_device_ops([])
    places, shards = _XLAC._get_local_shard_replica_and_indices([tensor])[0], _XLAC._get_local_shards([tensor])[0]
    return [(tuple(place), shard) for (_, place), (shard, _) in zip(places, shards, strict=True)]


def bytes_on_one_device(tensors: Iterable[Any]) -> int:
    def own(tensor: Any) -> int:
        if shards := xla_shards(tensor):
            return shards[0][1].nbytes
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        # By its storage, since a shard that is a view would keep the whole alive
        return local.untyped_storage().nbytes() if local is not tensor else local.nbytes

    return sum(map(own, tensors))


def moments_of(optimizer: Any) -> list[Tensor]:
    if hasattr(optimizer, "moments"):
        return [moment for kind in optimizer.moments for moment in kind]
    return [value for state in optimizer.state.values() for name, value in state.items() if name.startswith("exp_avg")]
