"""A model's own names, under whatever has wrapped it. This goes by the classes in the module tree, never by text."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import ModulesToSaveWrapper

# Each class, and the attribute under which it holds what it wraps
WRAPPERS = {
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "OptimizedModule": "_orig_mod",
    "SpmdFullyShardedDataParallel": "_orig_module",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
}
PEFT_WRAPPERS = {PeftModel: "base_model", BaseTuner: "model", BaseTunerLayer: "base_layer"}


def wrapped_under(module: Any) -> str | None:
    return next((WRAPPERS[cls.__name__] for cls in type(module).__mro__ if cls.__name__ in WRAPPERS), None)


def inside(module: Any) -> Any:
    return inside(getattr(module, key)) if (key := wrapped_under(module)) else module


def own_name(module: Any, name: str) -> str | None:
    """The name of a weight or a module in the bare model, or None for a copy that is not in use."""
    kept, steps = [], iter(name.split("."))
    for step in steps:
        while wrapped_under(module) not in (None, step):  # Some wrappers leave themselves out of some names.
            module = getattr(module, str(wrapped_under(module)))
        if isinstance(module, ModulesToSaveWrapper):
            in_use = [key for key in module.active_adapters if key in module.modules_to_save]
            step += f".{next(steps)}" if step == "modules_to_save" else ""
            if step != (f"modules_to_save.{in_use[0]}" if in_use else "original_module"):
                return None
        elif step not in (wrapped_under(module), *(key for c, key in PEFT_WRAPPERS.items() if isinstance(module, c))):
            kept.append(step)
        for key in step.split("."):
            module = getattr(module, key)
    return ".".join(kept)


def own_names(model: Any, name_of: Callable[[str], str | None]) -> dict[str, str]:
    """From the own name of each weight in use to the name that it has now."""
    names: dict[str, str] = {}
    for name, _ in model.named_parameters(remove_duplicate=False):
        if (own := name_of(name)) is not None and names.setdefault(own, name) != name:
            raise ValueError(f"{names[own]} and {name} would both be named {own}.")
    for name, _ in model.named_parameters():
        layer, is_lora, _ = name.rpartition(".lora_")
        if is_lora and isinstance(model.get_submodule(layer), BaseTunerLayer):
            home, own = name_of(layer), name_of(name)
            if f"{home}.weight" not in names or not own or not own.startswith(f"{home}."):
                raise ValueError(f"The LoRA weight {name} cannot be placed: it is named {own}, in the layer {home}.")
    return names


@contextmanager
def unwrapped(model: Any) -> Iterator[None]:
    """Take PyTorch's wrappers out of the tree for a while."""
    places = [(parent, key, child) for parent in model.modules() for key, child in parent.named_children()]
    for parent, key, child in places:
        parent._modules[key] = inside(child)
    try:
        yield
    finally:
        for parent, key, child in places:
            parent._modules[key] = child
