"""The names that a bare model gives its weights, under whatever has wrapped it.

This goes by the classes in the module tree, and never strips a substring from a name.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from peft import PeftModel
from peft.tuners.lora.layer import ParamWrapper
from peft.tuners.tuners_utils import BaseTuner, BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from torch import nn

from grpo_runtime.torch_private import set_child

NameOf = Callable[[str], str | None]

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


def wrapped_under(module: nn.Module) -> str | None:
    return next((WRAPPERS[cls.__name__] for cls in type(module).__mro__ if cls.__name__ in WRAPPERS), None)


def unwrap(module: nn.Module) -> nn.Module:
    return unwrap(getattr(module, key)) if (key := wrapped_under(module)) else module


def unwrapped_name(module: nn.Module, name: str) -> str | None:
    """The name of a weight or a module in the bare model, or None for a copy that is not in use."""
    kept, steps = list[str](), iter(name.split("."))
    for step in steps:
        while wrapped_under(module) not in (None, step):  # Some wrappers leave themselves out of some names.
            module = getattr(module, str(wrapped_under(module)))
        if isinstance(module, ModulesToSaveWrapper):
            in_use = [key for key in module.active_adapters if key in module.modules_to_save]
            step += f".{next(steps, '')}" if step == "modules_to_save" else ""
            if step != (f"modules_to_save.{in_use[0]}" if in_use else "original_module"):
                return None
        elif isinstance(module, ParamWrapper) and step == "base_layer":
            # PEFT nests one for each weight of an expert. Only their depth tells their adapters apart.
            is_nested = isinstance(module.base_layer, BaseTunerLayer)
            kept = [*kept, step] if is_nested else [each for each in kept if each != step]
        elif step not in (wrapped_under(module), *(key for c, key in PEFT_WRAPPERS.items() if isinstance(module, c))):
            kept.append(step)
        for key in step.split("."):
            module = getattr(module, key)
    return ".".join(kept)


def unwrapped_names(model: nn.Module, name_of: NameOf) -> dict[str, str]:
    """From the unwrapped name of each weight in use to the name that it has now."""
    names: dict[str, str] = {}
    for name, _ in model.named_parameters(remove_duplicate=False):
        if (bare := name_of(name)) is not None and names.setdefault(bare, name) != name:
            raise ValueError(f"{names[bare]} and {name} would both be named {bare}.")
    for name, _ in model.named_parameters():
        layer, is_lora, _ = name.rpartition(".lora_")
        if is_lora and isinstance(adapted := model.get_submodule(layer), BaseTunerLayer):
            bare_layer, bare = name_of(layer), name_of(name)
            base = f"{str(bare_layer).replace('.base_layer', '')}.{getattr(adapted, 'parameter_name', 'weight')}"
            if base not in names or not bare or not bare.startswith(f"{bare_layer}."):
                raise ValueError(
                    f"The LoRA weight {name} cannot be placed: it is named {bare}, in the layer {bare_layer}."
                )
    return names


@contextmanager
def unwrapped(model: nn.Module) -> Iterator[None]:
    """Take PyTorch's wrappers out of the tree for a while."""
    places = [(parent, key, child) for parent in model.modules() for key, child in parent.named_children()]
    for parent, key, child in places:
        set_child(parent, key, unwrap(child))
    try:
        yield
    finally:
        for parent, key, child in places:
            set_child(parent, key, child)
