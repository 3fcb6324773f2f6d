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


def allows_tf32() -> bool:
    """torch 2.9 has a second switch, and refuses to be asked about the first once that is used."""
    matmul = torch.backends.cuda.matmul
    return matmul.fp32_precision == "tf32" if torch.__version__ >= "2.9" else matmul.allow_tf32


def bytes_on_one_device(tensors: Iterable[Any]) -> int:
    def local_bytes(tensor: Any) -> int:
        if shards := local_shards(tensor):
            return shards[0][1].nbytes
        local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
        # By its storage, since a shard that is a view would keep the full tensor alive
        return local.untyped_storage().nbytes() if local is not tensor else local.nbytes

    return sum(map(local_bytes, tensors))


class Moments(list[Tensor]):
    """Those of Adam's moments that a process holds, and the first moments by weight or by name if that is known."""

    by_weight: Mapping[Tensor, Tensor] | None = None
    by_name: Mapping[str, Tensor] | None = None

    @classmethod
    def of(cls, reported: Any) -> "Moments":
        if isinstance(reported, cls):
            return reported
        if hasattr(reported, "param_groups"):
            return moments_of(reported)
        if not isinstance(reported, Mapping):
            return cls(reported or [])
        moments = cls()
        moments.by_name = reported
        return moments

    def first_by_name(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
        if self.by_weight is not None:
            return copies({name: self.by_weight[each] for name, each in weights.items() if each in self.by_weight})
        if self.by_name is None:
            return None
        for name, moment in self.by_name.items():
            if name not in weights or getattr(moment, "shape", None) != weights[name].shape:
                raise ValueError(f"job.report takes one first moment for each weight, of its shape. {name!r} is none.")
        return copies(self.by_name)


def moments_of(optimizer: Any) -> Moments:
    if hasattr(optimizer, "moments"):
        return Moments(moment for kind in optimizer.moments for moment in kind)
    states = optimizer.state
    moments = Moments(value for state in states.values() for name, value in state.items() if name.startswith("exp_avg"))
    moments.by_weight = {weight: state["exp_avg"] for weight, state in states.items() if "exp_avg" in state}
    return moments
