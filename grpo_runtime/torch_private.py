"""Every private name of PyTorch's that the runtime and the reference use, so that a new release is checked here."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.distributed import Store, distributed_c10d
from torch.utils._pytree import tree_map_only


def map_tensors(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    return tree_map_only(Tensor, function, tree)


def is_view_of_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor._base, nn.Parameter)


def is_fsdp1_flat_parameter(weight: Tensor) -> bool:
    return hasattr(weight, "_is_flat_param")


def own_store_client() -> Store:
    """A connection to the launcher's store that the main thread cannot hold up. Before torch 2.8 there is only one."""
    store = distributed_c10d._get_default_store()
    return store.clone() if hasattr(store, "clone") else store


def set_child(parent: nn.Module, key: str, child: nn.Module) -> None:
    """Some wrappers pass `setattr` on to the module that they wrap."""
    parent._modules[key] = child
