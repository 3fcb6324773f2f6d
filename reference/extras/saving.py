"""Saving a model, or its adapter alone, so that plain transformers and PEFT load it."""

from pathlib import Path

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from .parallel import full_tensor
from .param_names import NameOf, unwrapped, unwrapped_names


def save_model(model: PreTrainedModel, name_of: NameOf, folder: Path, writes: bool) -> None:
    """Every rank gathers the weights, and one `writes` them."""
    with unwrapped(model):
        unwrapped_names(model, name_of)
        state = model.state_dict(keep_vars=True)
        # By tensor and not by name, so that tied weights stay tied
        gathered = {weight: full_tensor(weight).cpu() for weight in dict.fromkeys(state.values())}
        if not writes:
            return
        if not isinstance(model, PeftModel):
            renamed = {name_of(name): gathered[weight] for name, weight in state.items() if name_of(name)}
            model.save_pretrained(folder, state_dict=renamed)
            return
        model.save_pretrained(folder, state_dict={name: gathered[weight] for name, weight in state.items()})
        layers = [
            name for name, each in model.named_modules() if isinstance(each, BaseTunerLayer | ModulesToSaveWrapper)
        ]
        rename_adapter_layers(folder, {name: name_of(name) for name in layers})


def rename_adapter_layers(folder: Path, names: dict[str, str | None]) -> None:
    """PEFT writes each layer under the path that it has now. Give those that differ their unwrapped names."""
    paths = {f"{now}.": f"base_model.model.{bare}." for now, bare in names.items()}
    changed = {now: bare for now, bare in paths.items() if now != bare}

    def renamed(key: str) -> str:
        return next((bare + key.removeprefix(now) for now, bare in changed.items() if key.startswith(now)), key)

    if changed:
        file = folder / "adapter_model.safetensors"
        save_file({renamed(key): value.clone() for key, value in load_file(file).items()}, file, {"format": "pt"})
