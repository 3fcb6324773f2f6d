"""Unwrapped parameter names (FQNs): what the bare model calls a weight, under PEFT, FSDP, DDP or torch.compile.

This goes by the classes in the module tree, never by text.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from peft import PeftModel
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import Tensor
from torch.nn import Module

from .torch_private import submodules_of

NameOf = Callable[[str], str | None]

# By name, since importing one of them would start torch-xla
TORCH_WRAPPERS = {
    "_checkpoint_wrapped_module": ("ActivationWrapper",),
    "_fsdp_wrapped_module": ("FullyShardedDataParallel", "XlaFullyShardedDataParallel"),
    "_orig_mod": ("OptimizedModule",),
    "_orig_module": ("SpmdFullyShardedDataParallel",),
    "module": ("DistributedDataParallel", "DataParallel"),
}
PEFT_WRAPPERS = {"base_model": PeftModel, "model": BaseTuner, "base_layer": BaseTunerLayer}


def wraps(module: Module, key: str) -> bool:
    return key in TORCH_WRAPPERS and any(cls.__name__ in TORCH_WRAPPERS[key] for cls in type(module).__mro__)


def wrapped_by(module: Module) -> Module | None:
    return next((child for key, child in submodules_of(module).items() if wraps(module, key)), None)


def innermost(module: Any) -> Any:
    return module if (inner := wrapped_by(module)) is None else innermost(inner)


def unwrapped_name(module: Any, name: str) -> str | None:
    """The name of a weight or a module in the bare model, or None for a copy that is not in use."""
    steps, kept = name.split("."), list[str]()
    while steps:
        if isinstance(module, Tensor):  # bitsandbytes saves a weight's scales under its name.
            return ".".join(kept + steps)
        step = steps.pop(0)
        while step not in submodules_of(module) and (inner := wrapped_by(module)) is not None:
            module = inner  # Some wrappers leave themselves out of some names.
        if not hasattr(module, step):
            raise ValueError(f"The model has no weight or module {name!r}: nothing there is named {step!r}.")
        child = getattr(module, step)
        if isinstance(module, ModulesToSaveWrapper):
            if step == "modules_to_save" and steps:
                child = getattr(child, steps.pop(0))
            copies = [module.modules_to_save[key] for key in module.active_adapters if key in module.modules_to_save]
            if child is not (copies[0] if copies else module.original_module):
                return None
        elif isinstance(module, ParamWrapper) and step == "base_layer":
            # PEFT nests one for each weight of an expert. Only their depth tells their adapters apart.
            kept = [*kept, step] if isinstance(child, BaseTunerLayer) else [each for each in kept if each != step]
        elif not wraps(module, step) and not isinstance(module, PEFT_WRAPPERS.get(step, ())):
            kept.append(step)
        module = child
    return ".".join(kept)


def unwrapped_names(model: Module, name_of: NameOf) -> dict[str, str]:
    """From the name that each weight in use has now to its unwrapped one. A weight that would be lost is an error."""
    names = {name: name_of(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    holders: dict[str, str] = {}
    for name, unwrapped in names.items():
        if unwrapped in holders:
            raise ValueError(f"{holders[unwrapped]} and {name} would both be named {unwrapped}.")
        if unwrapped is not None:
            holders[unwrapped] = name
    for path, layer in outermost_adapted(model):
        layer_name, base = name_of(path), set(layer.get_base_layer().parameters())
        for name, weight in layer.named_parameters(path):
            if not (names[name] or "").startswith(f"{layer_name}."):
                kind = "base" if weight in base else "LoRA"
                found = f"it is named {names[name]}, in the layer {layer_name}"
                raise ValueError(f"The {kind} weight {name} cannot be placed: {found}.")
    return {name: unwrapped for unwrapped, name in holders.items()}


def outermost_adapted(module: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(module, BaseTunerLayer):
        yield path, module
    else:
        for key, child in module.named_children():
            yield from outermost_adapted(child, f"{path}.{key}".lstrip("."))


class Wrappers:
    """The wrappers of PyTorch's that are in a model now."""

    def __init__(self, model: Module) -> None:
        self.found = [
            (submodules_of(parent), key, child, inner)
            for parent in model.modules()
            for key, child in parent.named_children()
            if (inner := innermost(child)) is not child
        ]

    @contextmanager
    def left_out(self) -> Iterator[None]:
        in_place = [
            (siblings, key, wrapper, inner)
            for siblings, key, wrapper, inner in self.found
            if siblings.get(key) is wrapper
        ]
        for siblings, key, _, inner in in_place:
            siblings[key] = inner
        try:
            yield
        finally:
            for siblings, key, wrapper, _ in in_place:
                siblings[key] = wrapper
