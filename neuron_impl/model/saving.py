"""Saving a model, or its adapter alone, so that plain transformers and PEFT load it."""

from functools import partial
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor

from grpo_runtime.checkpoint.format import rename_adapter_layers

from ..backends import extracts_graphs_only
from ..parallel.layout import Placement
from ..param_names import NameOf, Wrappers, own_name, own_names


def save_through_host(model: Any, placement: Placement, name_of: NameOf) -> None:
    """Make `save_pretrained` work on shards, and on XLA, where safetensors cannot read a tensor."""
    model.save_pretrained = partial(save_pretrained, model, placement, name_of)
    if isinstance(model, PeftModel):  # What is left once the adapter is merged
        base = model.get_base_model()
        base.save_pretrained = partial(save_pretrained, base, placement, partial(own_name, base))


def save_pretrained(
    model: Any, placement: Placement, name_of: NameOf, save_directory: Any, *args: Any, **options: Any
) -> None:
    if extracts_graphs_only():  # The weights are zeros.
        return
    if placement.ranks.topology.splits_weights:
        placement.ranks.wait("save_pretrained")
    with Wrappers(model).left_out():
        own_names(model, name_of)
        given = options.pop("state_dict", None)
        state = given or model.state_dict(keep_vars=True)
        wanted = dict.fromkeys(of_adapter(model, state) if isinstance(model, PeftModel) else state.values())
        on_host = dict(zip(wanted, placement.for_saving(list(wanted)), strict=False))
        if not placement.ranks.is_rank_zero:
            return
        save = partial(type(model).save_pretrained, model, save_directory, *args, **options)
        if not isinstance(model, PeftModel):
            keeps_names = given or hasattr(model, "peft_config")  # transformers then picks out the adapter by name.
            own = {name if keeps_names else name_of(name): on_host[tensor] for name, tensor in state.items()}
            save(state_dict={name: tensor for name, tensor in own.items() if name})
            return
        save(state_dict={name: on_host[tensor] for name, tensor in state.items() if tensor in on_host})
        layers = (BaseTunerLayer, AuxiliaryTrainingWrapper)
        paths = [path for path, module in model.named_modules() if isinstance(module, layers)]
        rename_adapter_layers(Path(save_directory), {path: name_of(path) for path in paths})


def of_adapter(model: Any, state: dict[str, Tensor]) -> list[Tensor]:
    """What PEFT may save. The frozen layers are not saved, so they are not read."""
    embeddings = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    resizable = {weight for module in embeddings for weight in module.parameters()}
    return [
        tensor
        for name, tensor in state.items()
        if tensor.requires_grad
        or tensor.ndim < 2
        or tensor in resizable
        or set(name.split(".")) & set(model.peft_config)
    ]
