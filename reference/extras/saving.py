"""Saving a model, or its adapter alone, so that plain transformers and PEFT load it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper

from grpo_runtime.checkpoint.format import rename_adapter_layers

from .parallel import whole
from .param_names import own_names, unwrapped


def save_model(model: Any, name_of: Callable[[str], str | None], folder: Path, writes: bool) -> None:
    """Every rank gathers the weights, and one `writes` them."""
    with unwrapped(model):
        own_names(model, name_of)
        state = model.state_dict(keep_vars=True)
        gathered = {weight: whole(weight).cpu() for weight in dict.fromkeys(state.values())}  # Tied ones stay tied.
        if not writes:
            return
        if not isinstance(model, PeftModel):
            own = {name_of(name): gathered[weight] for name, weight in state.items() if name_of(name)}
            model.save_pretrained(folder, state_dict=own)
            return
        model.save_pretrained(folder, state_dict={name: gathered[weight] for name, weight in state.items()})
        layers = [
            name for name, each in model.named_modules() if isinstance(each, BaseTunerLayer | ModulesToSaveWrapper)
        ]
        rename_adapter_layers(folder, {name: name_of(name) for name in layers})
