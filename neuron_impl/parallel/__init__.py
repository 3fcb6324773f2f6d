"""Data parallelism, FSDP and tensor parallelism. `Ranks` joins the processes, and a `Placement` holds the weights."""

from ..backends import Backend
from ..param_names import NameOf
from .fsdp2 import DTensorPlacement
from .layout import Placement
from .manual_tp_fsdp import ManualPlacement
from .process_group import Ranks


def open_placement(ranks: Ranks, backend: Backend, name_of: NameOf) -> Placement:
    if ranks.topology.is_spmd:
        from .spmd import SpmdPlacement

        return SpmdPlacement(ranks, backend, name_of)
    if not ranks.topology.splits_weights:
        return Placement(ranks, backend, name_of)
    return (DTensorPlacement if backend.name == "eager" else ManualPlacement)(ranks, backend, name_of)
